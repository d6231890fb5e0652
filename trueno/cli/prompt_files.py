"""Runs a JSON Lines file of prompts, and writes each result as soon as it is finished."""

import asyncio
import codecs
import hashlib
import io
import itertools
import json
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from trueno.core.errors import FileAccessError, InvalidValueError
from trueno.core.files import file_errors
from trueno.llm.model import Model, Options
from trueno.llm.text.results import Completion

#: Twice the sequences that a model runs at once, so that a free row is filled at the next step.
IN_FLIGHT = 128

STANDARD_INPUT = Path("-")

Record = dict[str, Any]
_REQUEST_KEYS = ("line", "id", "prompt", "messages", *Options.__annotations__)
#: The options whose value is a number, or true or false.
_SCALARS = {
    name
    for name, kind in Options.__annotations__.items()
    if kind in (int, float, bool, int | None, float | None)
}
_FORMS = 'a JSON string, or an object with "prompt" or "messages"'


class Line(NamedTuple):
    number: int
    text: str

    def request(self) -> Record:
        """The line's number and the keys of it that trueno reads. A null counts as absent."""
        if any("\udc80" <= character <= "\udcff" for character in self.text):
            raise InvalidValueError("not valid UTF-8; save the file as UTF-8")
        try:
            value = json.loads(self.text, strict=False)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise InvalidValueError(f"not JSON ({cause}); a line is {_FORMS}") from None
        except (ValueError, RecursionError):
            raise InvalidValueError("a number is too long, or the nesting too deep") from None
        if isinstance(value, str):
            value = {"prompt": value}
        if not isinstance(value, dict):
            raise InvalidValueError(f"a line is {_FORMS}, not {self.text[:40]}")
        request = _request_in(value | {"line": self.number})
        if "prompt" in request and "messages" in request:
            raise InvalidValueError('it has both "prompt" and "messages"; keep one')
        if "prompt" not in request and "messages" not in request:
            keys = [key for key in value if value[key] is not None][:8]
            raise InvalidValueError(f'it has no "prompt" or "messages", only {keys}')
        if not isinstance(request.get("prompt", ""), str):
            raise InvalidValueError('"prompt" must be a string')
        messages = request.get("messages", [{}])
        if not (messages and type(messages) is list and all(type(m) is dict for m in messages)):
            raise InvalidValueError('"messages" must list objects with a "role" and "content"')
        for message in messages:
            # A template would write "User" as it stands, where the model knows only "user".
            if isinstance(role := message.get("role"), str):
                message["role"] = unicodedata.normalize("NFKC", role).strip().lower()
        return request


class PromptFile:
    """The lines that are not blank, read as they are needed, or the items of one JSON array."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with file_errors("read", path):
            is_piped = path == STANDARD_INPUT
            raw = open(0 if is_piped else path.expanduser(), "rb", closefd=not is_piped)  # noqa: SIM115
            # Windows PowerShell's `>` writes UTF-16.
            is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._stream = io.TextIOWrapper(
            raw, "utf-16" if is_wide else "utf-8", "replace" if is_wide else "surrogateescape"
        )

    def __iter__(self) -> Iterator[Line]:
        lines = self._lines()
        first = list(itertools.islice(lines, 1))
        if first and first[0].text.startswith("["):
            return iter(self._items([*first, *lines]))
        return itertools.chain(first, lines)

    def _items(self, lines: list[Line]) -> list[Line]:
        """An array's items, numbered as if each had a line. `lines`, if they are no array."""
        try:
            items = json.loads("\n".join(line.text for line in lines), strict=False)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and error.msg != "Extra data":
                number = lines[error.lineno - 1].number
                raise InvalidValueError(
                    f"{self.path}, line {number}: the JSON array is broken: {error.msg}"
                ) from None
            return lines
        return [Line(n, json.dumps(item, ensure_ascii=False)) for n, item in enumerate(items, 1)]

    def _lines(self) -> Iterator[Line]:
        with file_errors("read", self.path):
            for number, text in enumerate(self._stream, 1):
                # Files that were joined have a BOM in the middle too.
                if text := text.removeprefix("\ufeff").strip():
                    yield Line(number, text)

    def count(self) -> int | None:
        """None for a pipe, which can be read only once."""
        if self.path == STANDARD_INPUT or not self._stream.seekable():
            return None
        total = sum(1 for _ in self)
        self._stream.seek(0)
        return total

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.close()


class ResultFile:
    """Stdout, or a file that only ever grows. Always UTF-8, as JSON Lines asks."""

    def __init__(self, path: Path | None, *, resume: bool = False) -> None:
        self._path = path and path.expanduser()
        self._finished: set[bytes] = set()
        self._stream: BinaryIO = sys.stdout.buffer
        if self._path is None:
            return
        with file_errors("write", self._path):
            is_torn = self._path.is_file() and self._read_earlier(self._path, resume)
            self._stream = self._path.open("ab")
            if is_torn:
                self._stream.write(b"\n")

    def has(self, request: Record) -> bool:
        return _digest(request) in self._finished

    def add(self, request: Record, done: Completion) -> None:
        result: Record = {
            "text": done.text,
            "tokens": len(done.tokens),
            "finish_reason": done.finish_reason,
        }
        extras = {
            "reasoning": done.reasoning,
            "tool_calls": [asdict(call) for call in done.tool_calls],
            "token_logprobs": [asdict(one) for one in done.logprobs or ()],
        }
        result |= {key: value for key, value in extras.items() if value}
        line = json.dumps(request | result, ensure_ascii=False) + "\n"
        self._stream.write(line.encode(errors="backslashreplace"))
        self._stream.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._path is not None:
            self._stream.close()

    def _read_earlier(self, path: Path, resume: bool) -> bool:
        """Note the results in `path`, and return whether its last line was left unfinished."""
        line = b"\n"
        with path.open("rb") as earlier:
            if earlier.peek(1) and not resume:
                raise FileAccessError(
                    f"{path} exists already; pass --resume to add to it, or name another file"
                )
            for line in earlier:
                with suppress(ValueError, RecursionError):
                    if isinstance(result := json.loads(line), dict) and "finish_reason" in result:
                        self._finished.add(_digest(_request_in(result)))
            # A killed run may leave half a line, but never a whole one that is no result.
            if line.endswith(b"\n") and earlier.tell() and not self._finished:
                raise FileAccessError(f"{path} holds no results to resume; name another file")
        return not line.endswith(b"\n")


@dataclass
class Tally:
    answered: int = 0
    failed: int = 0
    #: Results that an earlier run had written.
    kept: int = 0
    tokens: int = 0


async def answer_all(
    model: Model,
    prompts: PromptFile,
    results: ResultFile,
    frame: Callable[[Any], Any],
    settings: Record,
    report: Callable[[Line, Exception | None], None],
) -> Tally:
    """`frame` makes the model's input from a line's prompt, and `report` hears of each line."""
    lines, tally = iter(prompts), Tally()

    async def answer(request: Record) -> None:
        if results.has(request):
            tally.kept += 1
            return
        prompt = request["prompt"] if "prompt" in request else request["messages"]
        own = {key: request[key] for key in Options.__annotations__ if key in request}
        done = await model.generate(frame(prompt), **(settings | own))
        results.add(request, done)
        tally.answered += 1
        tally.tokens += len(done.tokens)

    async def serve() -> None:
        for line in lines:
            try:
                await answer(line.request())
            except InvalidValueError as error:
                tally.failed += 1
                report(line, error)
            else:
                report(line, None)
            await asyncio.sleep(0)  # A long run of skipped lines must not hold up Ctrl-C.

    await asyncio.gather(*(serve() for _ in range(IN_FLIGHT)))
    return tally


def _request_in(record: Record) -> Record:
    given = {key: record[key] for key in _REQUEST_KEYS if record.get(key) is not None}
    return {key: _scalar(value) if key in _SCALARS else value for key, value in given.items()}


def _scalar(value: object) -> object:
    """What a spreadsheet meant by `"3"`, `3.0` or `"FALSE"`."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _digest(request: Record) -> bytes:
    return hashlib.blake2b(json.dumps(request).encode(), digest_size=16).digest()
