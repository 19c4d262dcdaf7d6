"""Reads a log line by line, whatever mix of prints, bars, tables and JSON it is."""

import re
from collections.abc import Callable

from halfstep.log_doctor import trainers
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import Notes
from halfstep.log_doctor.readers import json_rows, lists
from halfstep.log_doctor.readers.blocks import Blocks
from halfstep.log_doctor.readers.columns import Objects
from halfstep.log_doctor.readers.joined import records_in
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.readers.names import HELD_OUT
from halfstep.log_doctor.readers.nearby import Nearby
from halfstep.log_doctor.readers.numbers import MAX_ANALYSED, split
from halfstep.log_doctor.readers.prints import HEADER_HINT, Prints
from halfstep.log_doctor.readers.table import Table, assume_header, find_header
from halfstep.log_doctor.readers.upcoming import Line, Upcoming

# A colour code that is pasted often loses its first character.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\ufffd?\[\d\d?(?:;\d{1,3}){0,4}m(?![ \]]?\d+s)")
_RANK = re.compile(r"(?:\[(?:rank|default|\d{1,5},)?\d{1,5}\](?:<\w+>)?:)+")
_TASK = re.compile(r" {0,4}\d{1,5}: ")  # as Slurm marks a line, and as many loops count
_FOLD = re.compile(r"(?i)\W*fold\W{0,3}(\d\d?)(?: ?/ ?\d+)?\W*")
# What is printed while a bar is shown begins where the bar ends.
_GLUE = re.compile(r"((?:it/s|s/it|:\d\d<)[^\[\]]{0,400}\])(?=[^\s:,]| +(?:[{\[]|\d+%\|))")
_MANTISSA = re.compile(r"(?<![\w.])\d(?:\.\d*)?(?:[eE][-+]?0?)?$")
_HELD_OUT_HEADING = re.compile(rf"(?i)(?:{'|'.join(HELD_OUT)})(?: [a-z]+)?:")


def _rank_end(text: str, start: int = 0) -> int:
    return mark.end() if (mark := _RANK.match(text, start)) else start


class Lines:
    def __init__(self, notes: Notes, given: Given, take: Callable[[list[Entry]], object]) -> None:
        self._notes, self._given = notes, given
        self._objects = Objects(notes, given, trainers.JSON_LINES)
        self._lists = Objects(notes, given, trainers.ANY)
        self._nearby = Nearby(take)
        self._last_record = ""
        self._rank = 0, ""  # a line's mark holds for all that carriage returns part in it
        self._tables: list[Table] = []  # the one in use, and a later line that may be a header
        self._upcoming = Upcoming(lambda text: split(text[_rank_end(text) :]))
        self._blocks = Blocks()
        self._prints = Prints(notes, given, take, self._take_header, self._nearby, self._upcoming)

    def read(self, line: int, text: str, cut_off: bool = False) -> None:
        if "[" in text and ("\x1b" in text or "[0m" in text):
            text = _ESCAPES.sub("", text)
        if " <-" in text:  # as people mark a line
            text = text.partition(" <-")[0]
        if "\b" in text:  # Keras redraws with backspaces
            text = text.strip("\b").rpartition("\b")[2]
        records = records_in(text)
        for record in records:
            for ready in self._upcoming.add(Line(line, record, cut_off and record is records[-1])):
                self._read_line(ready.number, ready.text, ready.cut_off)

    def finish(self) -> None:
        for ready in self._upcoming.rest():
            self._read_line(ready.number, ready.text, ready.cut_off)
        for line, text in self._blocks.release():
            self._read_part(line, text, False)
        self._nearby.release()

    def _read_line(self, line: int, text: str, cut_off: bool) -> None:
        bare = text.strip()
        if line == 1 and not self._given and (tables := assume_header(bare, self._notes)):
            self._tables = tables
        if not bare:
            self._nearby.wiped |= bool(text)
        elif len(bare) < 60 and (fold := _FOLD.fullmatch(bare)):
            self._nearby.fold = f"fold {fold[1]}"
        elif len(bare) < 30 and _HELD_OUT_HEADING.fullmatch(bare):
            self._prints.held_out_line = line + 1
        elif self._blocks.takes(bare):
            for number_of, joined in self._blocks.add(line, bare):
                self._read_glued(number_of, joined, cut_off and joined is bare)
        else:
            self._read_glued(line, text, cut_off)

    def _read_glued(self, line: int, text: str, cut_off: bool) -> None:
        is_glued = "]" in text and ("it" in text or "<" in text) and _GLUE.search(text)
        for part in _GLUE.sub("\\1\n", text).split("\n") if is_glued else (text,):
            self._read_part(line, part, cut_off)

    def _read_part(self, line: int, text: str, cut_off: bool) -> None:
        quote, rank = text, self._rank[1] if self._rank[0] == line else ""
        text = self._without_cut_number(line, text) if cut_off else text
        task = _TASK.match(text)
        start = 0
        if task and self._prints.stands_alone(text[task.end() :], bool(self._tables)):
            start = task.end()
        if end := _rank_end(text, start):
            rank, text = text[:end].strip(), text[end:].lstrip()
            self._rank = line, rank
        entries = self._read_object(line, text) if text[:1] == "{" else None
        if entries is None and self._tables:
            entries = self._read_row(line, text, cut_off)
        if entries is None:
            entries = [] if self._read_lists(line, text) else self._prints.read(line, text)
        for entry in entries:
            entry.rank, entry.cut_off = rank, cut_off
            entry.text = quote if rank else entry.text
        if entries:
            self._nearby.pass_on(entries)
            if entries[0].series:
                self._prints.has_loss, self._last_record = True, quote

    def _without_cut_number(self, line: int, text: str) -> str:
        """A "5.2e-03" that the end of the file cuts to "5.2" would pass for a blow-up."""
        cut = _MANTISSA.search(text, max(0, len(text) - 40))
        before = split(self._last_record)[1][len(split(text[: cut.start()])[1]) :] if cut else []
        if not cut or not before or "e" not in before[0].lower():
            return text
        self._notes.add(f"Line {line} ends in {cut[0]}, which may be cut off, and was left out.")
        return text[: cut.start()]

    def _read_object(self, line: int, text: str) -> list[Entry] | None:
        try:
            row = json_rows.row_of(text) if '"' in text[:4] else None
        except RecursionError:
            self._notes.add(f"Line {line} was left out: its {json_rows.TOO_DEEP}.", "depth")
            return []
        entries = None if row is None else self._objects.read(line, row, text)
        # A structured logger wraps a line of text.
        return entries if entries or not row or not {"message", "msg", "log"} & {*row} else None

    def _take_header(self, text: str) -> bool:
        if tables := find_header(text, self._given, self._notes):
            self._tables = [*self._tables[:1], *tables]
        return bool(tables)

    def _read_row(self, line: int, text: str, cut_off: bool) -> list[Entry] | None:
        for table in reversed(self._tables):
            entries = table.read(line, text, cut_off)
            if entries is not None:
                self._tables = [table] if entries else self._tables
                return entries
        return None

    def _read_lists(self, line: int, text: str) -> bool:
        """Lists on many lines of one shape are the terms of each step, and no history."""
        if not (delimiter := lists.delimiter_in(text[:MAX_ANALYSED])):
            return False
        if not (line == 1 or self._given or HEADER_HINT.search(text.lower())):
            return False
        gaps, numbers = split(text)
        if self._prints.knows(gaps):
            return False
        if [*map(len, self._upcoming.rows_like(gaps[:-1], numbers))].count(len(numbers)) > 1:
            return False
        found = False
        for row in lists.rows_of_lists(text, delimiter, line == 1):
            if entries := self._lists.read(line, row):
                self._nearby.pass_on(entries)
                found = True
        self._prints.has_loss |= found
        return found
