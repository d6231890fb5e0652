import io
import os
import re
import select
import signal
import sys

import pytest

from tests.cli.support import ENDLESS, ON_CPU, PATIENCE, library_answer, started, user


@pytest.fixture
def chat(cli, tiny, monkeypatch):
    def run(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return cli("chat", tiny, *ON_CPU, *flags)

    return run


def test_an_answer_follows_from_the_turns_before_it(chat, tiny):
    first = library_answer(tiny, [user("one")], max_tokens=6)
    turns = [user("one"), {"role": "assistant", "content": first}, user("two")]
    second = library_answer(tiny, turns, max_tokens=6)
    assert chat(["one", "", "two"], "--max-tokens", 6)[:2] == (0, f"{first}\n{second}\n")


@pytest.mark.parametrize("farewell", ["/exit", " /Quit ", "/bye"])
def test_commands_are_not_sent_to_the_model(chat, tiny, farewell):
    answer = library_answer(tiny, [user("one")], max_tokens=6)
    done = chat(["one", "/clear", "/help", "one", farewell, "two"], "--max-tokens", 6)
    assert done[:2] == (0, f"{answer}\n{answer}\n")


def test_a_full_context_forgets_old_turns_and_refuses_only_what_can_never_fit(chat):
    done = chat(["one"] * 4 + ["? " * 99, "two"], "--context", 96, "--max-tokens", 8)
    assert done.status == 0 and done.err.count("tokens/s") == 5
    assert "the context is full" in done.err and "but the context holds 96" in done.err


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal_ctrl_c_stops_the_answer_and_ctrl_d_leaves(tiny):
    keyboard, terminal = os.openpty()
    screen = bytearray()

    def wait_for(pattern):
        while not (found := re.search(pattern, screen, re.DOTALL)):
            assert select.select([keyboard], [], [], PATIENCE)[0], screen
            screen.extend(os.read(keyboard, 4096))
        seen = bytes(screen[: found.end()])
        del screen[: found.end()]
        return seen

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with started("chat", tiny, *ENDLESS, *ON_CPU, variables={"TERM": "dumb"}, **streams) as chat:
        os.close(terminal)
        wait_for(rb"\n> ")
        for question in (b"first", b"second"):
            os.write(keyboard, question + b"\n")
            wait_for(question + rb"\r\n.{20}")
            chat.send_signal(signal.SIGINT)
            cut_off = wait_for(rb"\n> $")
            assert b"tokens/s" not in cut_off and b"Traceback" not in cut_off
        os.write(keyboard, b"\x04")
        assert chat.wait(PATIENCE) == 0
    os.close(keyboard)
