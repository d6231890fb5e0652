import io
import json
import os
import re
import select
import signal
import sys
import time
from contextlib import contextmanager

import pytest

from tests.cli.support import ENDLESS, ON_CPU, PATIENCE, library_answer, started, user

#: A terminal is asked to mark pastes for as long as the prompt is shown.
PROMPT, PASTES_OFF = rb"\x1b\[\?2004h", rb"\x1b\[\?2004l"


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


def test_a_mistyped_command_is_not_sent_but_a_path_or_a_doubled_slash_is(chat, tiny, tmp_path):
    saved = tmp_path / "chat.json"
    done = chat(["/claer", "/etc/hosts?", "//think", f"/save {saved}"], "--max-tokens", 4)
    assert "unknown command /claer; did you mean /clear?" in done.err
    assert questions_in(saved) == ["/etc/hosts?", "/think"]


def test_set_changes_later_answers_and_a_bad_value_changes_nothing(chat, tiny):
    messages = [{"role": "system", "content": "Be brief."}, user("one")]
    sampled = library_answer(tiny, messages, max_tokens=5, temperature=2, seed=3)
    greedy = library_answer(tiny, [user("one")], max_tokens=5)
    lines = ["/set max-tokens 5", "/set temperature=2", "/set seed 3", "/set system Be brief."]
    lines += ["/set temperature hot", "/set colour red", "/set", "one"]
    done = chat([*lines, "/clear", "/set temperature", "/set system", "one"])
    assert done[:2] == (0, f"{sampled}\n{greedy}\n") and sampled != greedy
    assert done.err.count("error") == 2 and "temperature 2\n" in done.err


def test_a_saved_chat_goes_on_where_it_was(chat, tmp_path):
    saved, flags = tmp_path / "a chat.json", ("--max-tokens", 6)
    whole = chat(["one", "two"], "--system", "Be brief.", *flags).out
    first = chat(["one", f"/save {saved}", f"/save {saved}"], "--system", "Be brief.", *flags).out
    assert first + chat([f"/load '{saved}'", "two"], *flags).out == whole


def test_save_and_load_leave_other_files_and_the_chat_alone(chat, tmp_path):
    (other := tmp_path / "notes.json").write_text('{"messages": [1]}')
    lines = ["one", f"/save {other}", f"/load {other}", f"/load {other}x", "/save", "two"]
    done = chat(lines, "--max-tokens", 6)
    assert done.out == chat(["one", "two"], "--max-tokens", 6).out
    assert done.err.count("error") == 4 and other.read_text() == '{"messages": [1]}'


def questions_in(path):
    return [m["content"] for m in json.loads(path.read_text())["messages"] if m["role"] == "user"]


class Terminal:
    def __init__(self, keyboard):
        self._keyboard, self._screen = keyboard, bytearray()

    def type(self, keys):
        """Once the prompt takes keys one by one: before that, the system would edit the line."""
        import termios

        deadline = time.monotonic() + PATIENCE
        while termios.tcgetattr(self._keyboard)[3] & termios.ICANON:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        os.write(self._keyboard, keys)

    def wait_for(self, pattern):
        """What was shown up to the end of the match."""
        while not (found := re.search(pattern, self._screen, re.DOTALL)):
            assert select.select([self._keyboard], [], [], PATIENCE)[0], self._screen
            self._screen.extend(os.read(self._keyboard, 4096))
        seen = bytes(self._screen[: found.end()])
        del self._screen[: found.end()]
        return seen


@contextmanager
def on_a_terminal(kind, *arguments):
    if os.name != "posix":
        pytest.skip("needs a pseudo-terminal")
    keyboard, device = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    variables = {"TERM": kind, "PROMPT_TOOLKIT_NO_CPR": "1"}
    with started(*arguments, *ON_CPU, variables=variables, **streams) as process:
        os.close(device)
        yield process, Terminal(keyboard)
    os.close(keyboard)


def test_on_a_terminal_ctrl_c_stops_the_answer_and_ctrl_d_leaves(tiny):
    with on_a_terminal("xterm", "chat", tiny, *ENDLESS) as (chat, terminal):
        terminal.wait_for(PROMPT)
        for question in (b"first", b"second"):
            terminal.type(question + b"\r")
            terminal.wait_for(PASTES_OFF + rb".{200}")
            chat.send_signal(signal.SIGINT)
            cut_off = terminal.wait_for(PROMPT)
            assert b"tokens/s" not in cut_off and b"Traceback" not in cut_off
        terminal.type(b"\x04")
        assert chat.wait(PATIENCE) == 0


def test_pasted_lines_are_one_message_and_the_history_is_kept(tiny, tmp_path):
    saved = tmp_path / "chat.json"
    marked_paste, up_arrow = b"\x1b[200~a\rb\rc\x1b[201~\r", b"\x1b[A"
    with on_a_terminal("xterm", "run", tiny, "--max-tokens", 3) as (_, terminal):
        for keys in (marked_paste, b"d\ne\nf\n", b"g\x1b\rh\r", f"/save {saved}\r".encode()):
            terminal.wait_for(PROMPT)
            terminal.type(keys)
        terminal.wait_for(b"saved to")
    assert questions_in(saved) == ["a\nb\nc", "d\ne\nf", "g\nh"]
    with on_a_terminal("xterm", "chat", tiny) as (_, terminal):
        terminal.wait_for(PROMPT + rb".*>")
        terminal.type(up_arrow)
        terminal.wait_for(b"/save")


def test_a_dumb_terminal_takes_a_paste_and_ctrl_d_too(tiny):
    with on_a_terminal("dumb", "chat", tiny, "--max-tokens", 3) as (chat, terminal):
        terminal.wait_for(rb"leaves.*> ")
        terminal.type(b"a\nb\nc\n")
        terminal.wait_for(rb"tokens/s.*> ")
        terminal.type(b"\x04")
        assert chat.wait(PATIENCE) == 0
