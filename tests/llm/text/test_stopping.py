import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trueno.core.errors import TruenoError
from trueno.llm.text.stopping import StopStrings


def test_only_what_may_begin_a_stop_string_waits():
    stop = StopStrings("\nUser:")
    pieces = ["Hi\nU", "p", "!\n", "User", ": more", "and more"]
    assert [stop.push(piece) for piece in pieces] == ["Hi", "\nUp", "!", "", "", ""]
    assert stop.stopped
    assert stop.flush() == ""


def test_without_stop_strings_text_passes_at_once():
    assert StopStrings(None).push("Hi\n") == "Hi\n"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("ab🦙", min_size=1, max_size=4), max_size=3), st.lists(st.text("ab🦙")))
def test_any_cut_into_pieces_gives_the_text_before_the_first_stop(strings, pieces):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(string) for string in strings if text[:end].endswith(string)]:
            expected = text[: end - max(lengths)]
            break
    stop = StopStrings(strings)
    assert "".join(map(stop.push, pieces)) + stop.flush() == expected
    assert stop.stopped == (expected != text)


@pytest.mark.parametrize("stop", ["", ["a", ""], 3, [3], b"a"])
def test_a_bad_stop_string_is_refused(stop):
    with pytest.raises(TruenoError, match="stop"):
        StopStrings(stop)
