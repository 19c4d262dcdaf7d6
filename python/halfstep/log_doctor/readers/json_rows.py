"""JSON as flat rows: one object on a line, or the items of a document's arrays."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import json_stream

from halfstep.log_doctor.problems import MAX_JSON_DEPTH, LogError, Notes

Row = dict[str, object]
TOO_DEEP = f"JSON is nested beyond the limit of {MAX_JSON_DEPTH} levels"
_NUMBERED = re.compile(r"(?i)(?:(epoch|step|iter)[_ ]?)?(\d{1,15})")
_EXPORT = ("Wall time", "Step", "Value")
_PRINTED = {"text", "data"}  # the keys of output in a notebook, and in Kaggle's log
_MAX_ROW = 10_000  # values


def _flat(value: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_JSON_DEPTH:
        raise RecursionError
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _flat(item, f"{prefix}{key}/", depth + 1)
        else:
            yield prefix + key, item[0] if isinstance(item, list) and item else item


def row_of(text: str) -> Row | None:
    """None if the text is not one object. Raises RecursionError beyond the limit."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return dict(_flat(value, "", 1)) if isinstance(value, dict) else None


def _is_place(key: str | int) -> bool:
    """In an array, or in an object whose keys number its rows, as pandas' do."""
    return isinstance(key, int) or bool(_NUMBERED.fullmatch(key))


def _counter_of(key: str | int) -> Row:
    match = _NUMBERED.fullmatch(key) if isinstance(key, str) else None
    return {match[1] or "steps": int(match[2])} if match else {}


class _ByLine(io.TextIOBase):
    """Gives the parser one line at a time, so that each value's line is known."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self.line = 0
        self.ended = False
        self._at_start = True
        self._has_begun = False

    def read(self, size: int | None = -1, /) -> str:
        piece = self._text.readline(size if size is not None and size >= 0 else 1 << 16)
        if piece:
            self.line += self._at_start
            self._at_start = piece.endswith("\n")
        self.ended = size != 0 and not piece
        self._has_begun |= piece.lstrip().startswith(("{", "["))
        return piece if self._has_begun or not piece else "\n"  # in place of a remark above it


def read_document(
    text: TextIO,
    notes: Notes,
    take: Callable[[int, Row], object],
    take_text: Callable[[int, str], object],
) -> tuple[int, bool]:
    """Reads to the end of the document, or to where it breaks. Returns that line, and whether
    it broke before the end of the file. `take_text` gets the printed lines that it holds."""
    lines = _ByLine(text)
    row: Row = {}
    item: tuple[object, ...] = ()
    start = 0
    header: dict[str | int, str] = {}  # of a table that lists its "columns" before its "data"

    def visit(value: object, path: tuple[str | int, ...]) -> None:
        nonlocal row, item, start
        if len(path) > MAX_JSON_DEPTH:
            raise RecursionError
        if path[:-1] == ("columns",) and len(header) < _MAX_ROW:
            header[path[1]] = str(value)
            return
        if len(path) == 3 and path[0] == "data" and path[2] in header:
            path = (*path[:2], header[path[2]])
        depth = next((n for n, key in enumerate(path, 1) if _is_place(key)), None)
        if depth is None:
            return
        owner = path[-2:][0] if isinstance(path[-1], int) else path[-1]
        if isinstance(value, str) and " " in value and owner in _PRINTED:
            for printed in value.splitlines():
                take_text(lines.line, printed)
            return
        if path[:depth] != item:
            if row:
                take(start, row)
            item, start = path[:depth], lines.line
            row = _counter_of(path[depth - 1])
        keys = path[depth:] or path[: depth - 1]  # or else the array is one metric's
        if not keys:
            keys = ("loss",)
            notes.add("The array does not name its values, so they were taken for the loss.")
        if len(path) == 2 and keys[0] in (0, 1, 2):
            # A pair is a step and a value. TensorBoard's export puts the time before them.
            cells = [*row.values(), value]
            row = dict(zip(("step", "loss") if keys[0] == 1 else _EXPORT, cells, strict=False))
            return
        if len(row) < _MAX_ROW:
            row["/".join(map(str, keys))] = value

    is_whole = False
    try:
        json_stream.visit(lines, visit)
        is_whole = True
    except RecursionError:
        raise LogError(f"its {TOO_DEEP}.") from None
    except (ValueError, StopIteration):
        pass
    broke = not is_whole and not lines.ended
    if not (is_whole or broke):
        notes.add("The JSON is cut off. It was read up to the cut.")
    if row and (is_whole or broke):  # where the file is cut off, so may its last number be
        take(start, row)
    return lines.line, broke
