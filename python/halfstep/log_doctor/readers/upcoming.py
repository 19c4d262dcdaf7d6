"""Holds lines back for a while, so that the first of a kind is read with the next ones in view."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from halfstep.log_doctor.readers.counters import Rows
from halfstep.log_doctor.readers.names import DATE_WORDS

Split = Callable[[str], tuple[list[str], list[str]]]  # a line's gaps and its numbers

_MAX_LINES = 256
_MAX_CHARACTERS = 1 << 16
_MAX_KINDS = 256
_MAX_ROWS = 32
_UNSTEADY = re.compile(
    rf"\s|\b(?:{DATE_WORDS}|True|False)\b|\b[IWE]\d{{4}}\b"
)  # the last is glog's date


@dataclass(slots=True)
class Line:
    number: int
    text: str
    cut_off: bool
    parts: tuple[list[str], list[str]] | None = None


def _steady(gaps: list[str]) -> list[str]:
    """Without what changes between lines of one kind: padding, dates and flags."""
    return [_UNSTEADY.sub("", gap) for gap in gaps]


class Upcoming:
    def __init__(self, split: Split) -> None:
        self._split = split
        self._lines: deque[Line] = deque()
        self._characters = 0
        self._rows: dict[tuple[str, ...], Rows] = {}

    def add(self, line: Line) -> Iterator[Line]:
        """Gives the lines whose turn has come."""
        self._lines.append(line)
        self._characters += len(line.text)
        while len(self._lines) > _MAX_LINES or self._characters > _MAX_CHARACTERS:
            self._characters -= len(self._lines[0].text)
            yield self._lines.popleft()

    def rest(self) -> Iterator[Line]:
        while self._lines:
            yield self._lines.popleft()

    def rows_like(self, gaps: list[str], numbers: list[str]) -> Rows:
        """The numbers of the first lines that begin with these gaps. They are kept, so that the
        last lines of a log are read as its first were."""
        start = _steady(gaps)
        if known := self._rows.get(tuple(start)):
            return known
        rows = [numbers]
        for line in self._lines:
            if line.parts is None:
                its_gaps, its_numbers = self._split(line.text)
                line.parts = _steady(its_gaps), its_numbers
            if line.parts[0][: len(start)] == start and len(line.parts[1]) >= len(start):
                rows.append(line.parts[1])
        if len(self._rows) >= _MAX_KINDS:
            del self._rows[min(self._rows, key=lambda kind: len(self._rows[kind]))]
        return self._rows.setdefault(tuple(start), rows[:_MAX_ROWS])
