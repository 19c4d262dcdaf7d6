"""Reads a log line by line, whatever mix of prints, bars, tables and JSON it is."""

import math
import re
from collections.abc import Callable

from halfstep.log_doctor import remarks, trainers
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import Notes
from halfstep.log_doctor.readers import json_rows, lists, messages
from halfstep.log_doctor.readers.blocks import Blocks
from halfstep.log_doctor.readers.columns import Objects, note_names
from halfstep.log_doctor.readers.halvings import Halvings
from halfstep.log_doctor.readers.joined import records_in
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.readers.names import HELD_OUT
from halfstep.log_doctor.readers.nearby import Nearby
from halfstep.log_doctor.readers.shapes import NUMBER, Shape, analyse, number, words_in
from halfstep.log_doctor.readers.table import Table, assume_header, find_header
from halfstep.log_doctor.readers.upcoming import Line, Upcoming

# A colour code that is pasted often loses its first character.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\ufffd?\[\d\d?(?:;\d{1,3}){0,4}m(?![ \]]?\d+s)")
_RANK = re.compile(r"(?:\[(?:rank|default|\d{1,5},)?\d{1,5}\](?:<\w+>)?:)+")
_TASK = re.compile(r" {0,4}\d{1,5}: ")  # as Slurm marks a line, and as many loops count
_FOLD = re.compile(r"(?i)\W*fold\W{0,3}(\d\d?)(?: ?/ ?\d+)?\W*")
_BAR_BODY = re.compile(r"%\|[^|]{0,400}\|")
# What is printed while a bar is shown begins where the bar ends.
_GLUE = re.compile(r"((?:it/s|s/it|:\d\d<)[^\[\]]{0,400}\])(?=[^\s:,]| +(?:[{\[]|\d+%\|))")
_HEADER_HINT = re.compile(
    r"loss|norm|scale|value|gpu_mem|nll|xent|entropy|mse|cost|objective|ppl|perplexity"
)
# Both are matched in lower case, which is several times faster than ignoring it.
_HINT = re.compile(
    rf"step|it|epoch|batch|nan|trl|tel|avg|/ *\d|\[\d|{_HEADER_HINT.pattern}|{messages.HINT}"
)
_VALUE = re.compile(r"[.nN]")  # in a number that is no count
_MANTISSA = re.compile(r"(?<![\w.])\d(?:\.\d*)?(?:[eE][-+]?0?)?$")
_HELD_OUT_HEADING = re.compile(rf"(?i)(?:{'|'.join(HELD_OUT)})(?: [a-z]+)?:")
_NAME = re.compile(r"[A-Za-z][\w/.-]*\w")
_ROUNDED = re.compile(r"0\.00+")
# With whether its words could announce a skip or a stop, and the watch on its other numbers.
_Known = tuple[Shape, bool, Halvings]
_MAX_SHAPES = 4096
_MAX_ANALYSED = 10_000  # characters of a line of text


def _rank_end(text: str, start: int = 0) -> int:
    return mark.end() if (mark := _RANK.match(text, start)) else start


def _split(text: str) -> tuple[list[str], list[str]]:
    """The texts before, between and after a line's numbers, and the numbers."""
    text = text[:_MAX_ANALYSED]
    parts = NUMBER.split(_BAR_BODY.sub("%||", text) if "%|" in text else text)
    return parts[::2], parts[1::2]


class Lines:
    def __init__(self, notes: Notes, given: Given, take: Callable[[list[Entry]], object]) -> None:
        self._notes, self._given, self._take = notes, given, take
        self._shapes: dict[tuple[str, ...], _Known] = {}
        self._messages = messages.Messages(notes)
        self._objects = Objects(notes, given, trainers.JSON_LINES)
        self._lists = Objects(notes, given, trainers.ANY)
        self._nearby = Nearby(take)
        self._has_loss = False
        self._last_record = self._lead = ""
        self._held_out_line = 0  # the one below a heading such as "Test error:"
        self._rank = 0, ""  # a line's mark holds for all that carriage returns part in it
        self._tables: list[Table] = []  # the one in use, and a later line that may be a header
        self._upcoming = Upcoming(lambda text: _split(text[_rank_end(text) :]))
        self._blocks = Blocks()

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
            self._held_out_line = line + 1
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
        start = task.end() if task and self._stands_alone(text[task.end() :]) else 0
        if end := _rank_end(text, start):
            rank, text = text[:end].strip(), text[end:].lstrip()
            self._rank = line, rank
        entries = self._read_object(line, text) if text[:1] == "{" else None
        if entries is None and self._tables:
            entries = self._read_row(line, text, cut_off)
        if entries is None:
            entries = [] if self._read_lists(line, text) else self._read_text(line, text)
        for entry in entries:
            entry.rank, entry.cut_off = rank, cut_off
            entry.text = quote if rank else entry.text
        if entries:
            self._nearby.pass_on(entries)
            if entries[0].series:
                self._has_loss, self._last_record = True, quote

    def _without_cut_number(self, line: int, text: str) -> str:
        """A "5.2e-03" that the end of the file cuts to "5.2" would pass for a blow-up."""
        cut = _MANTISSA.search(text, max(0, len(text) - 40))
        before = _split(self._last_record)[1][len(_split(text[: cut.start()])[1]) :] if cut else []
        if not cut or not before or "e" not in before[0].lower():
            return text
        self._notes.add(f"Line {line} ends in {cut[0]}, which may be cut off, and was left out.")
        return text[: cut.start()]

    def _stands_alone(self, rest: str) -> bool:
        """Whether the rest of a line needs no count before it, so that the number is a rank."""
        if rest.lstrip().startswith(("{", "[rank", "[default")):
            return True
        gaps, numbers = _split(rest)
        shape, may_be_message, _ = self._shapes.get(tuple(gaps)) or self._learn(rest, gaps, numbers)
        layout = shape.layout
        if may_be_message or layout.trainer.name or "step" in layout.places:
            return True
        return bool(self._tables) and not layout.losses

    def _read_object(self, line: int, text: str) -> list[Entry] | None:
        try:
            row = json_rows.row_of(text) if '"' in text[:4] else None
        except RecursionError:
            self._notes.add(f"Line {line} was left out: its {json_rows.TOO_DEEP}.", "depth")
            return []
        entries = None if row is None else self._objects.read(line, row, text)
        # A structured logger wraps a line of text.
        return entries if entries or not row or not {"message", "msg", "log"} & {*row} else None

    def _read_row(self, line: int, text: str, cut_off: bool) -> list[Entry] | None:
        for table in reversed(self._tables):
            entries = table.read(line, text, cut_off)
            if entries is not None:
                self._tables = [table] if entries else self._tables
                return entries
        return None

    def _read_lists(self, line: int, text: str) -> bool:
        """Lists on many lines of one shape are the terms of each step, and no history."""
        if not (delimiter := lists.delimiter_in(text[:_MAX_ANALYSED])):
            return False
        if not (line == 1 or self._given or _HEADER_HINT.search(text.lower())):
            return False
        gaps, numbers = _split(text)
        if tuple(gaps) in self._shapes:
            return False
        if [*map(len, self._upcoming.rows_like(gaps[:-1], numbers))].count(len(numbers)) > 1:
            return False
        found = False
        for row in lists.rows_of_lists(text, delimiter, line == 1):
            if entries := self._lists.read(line, row):
                self._nearby.pass_on(entries)
                found = True
        self._has_loss |= found
        return found

    def _learn(self, whole: str, gaps: list[str], numbers: list[str]) -> _Known:
        text, guessing = whole[:_MAX_ANALYSED], not self._has_loss
        shape = analyse(text, gaps, numbers, self._given, guessing, self._upcoming.rows_like)
        shape.words = words_in(gaps)
        shape.lead = "#".join(gaps[: min(shape.layout.losses, default=len(gaps)) + 1])
        note_names(shape.layout, self._given, self._notes)
        if self._given:
            self._notes.see_names(_NAME.findall(text))
        self._notes.has_last_state_only |= shape.layout.trainer is trainers.LIGHTNING_RICH
        # A trainer that is known may tell one skip in three lines, of which two seem unread.
        is_known = shape.is_dump or shape.layout.trainer.name
        shape.speaks_of_skips = not is_known and bool(messages.SKIP_HINT.search(text.lower()))
        may_be_message = not shape.is_dump and messages.could_announce(text)
        known = shape, may_be_message, Halvings(numbers, shape.indices)
        shows_values = shape.layout.losses or shape.is_validation or shape.is_dump
        may_be_header = not shows_values and (self._given or _HEADER_HINT.search(text.lower()))
        if may_be_header and (tables := find_header(whole, self._given, self._notes)):
            self._tables = [*self._tables[:1], *tables]
            shape.mentions_loss = False
        elif len(text) < _MAX_ANALYSED // 4:
            if len(self._shapes) >= _MAX_SHAPES:
                self._shapes.clear()
            self._shapes[tuple(gaps)] = known
        return known

    def _read_text(self, line: int, whole: str) -> list[Entry]:
        whole = whole.replace("\u00a0", " ")  # as a paste from a web page has
        text = whole[:_MAX_ANALYSED]
        gaps, numbers = _split(text)
        key = tuple(gaps)
        known = self._shapes.get(key)
        shows_values = not self._has_loss and _VALUE.search(" ".join(numbers))
        if not (known or self._given or shows_values or _HINT.search(text.lower())):
            return []
        shape, may_be_message, halvings = known or self._learn(whole, gaps, numbers)
        values = {index: number(numbers[index]) for index in shape.indices}
        if shape.step_unit != 1:
            step = shape.layout.places["step"]
            values[step] = round(values[step] * shape.step_unit, 0)
        entry = shape.layout.entry(line, text, values)
        entry.label, entry.in_bar = shape.label, shape.is_bar
        if entry.lr == 0 or entry.grad_norm == 0:
            entry.exact_zeros = _exact_zeros(entry, shape, numbers)
        if may_be_message and self._messages.read(entry):
            return [entry]
        if halvings:
            self._notes.alarms.see_if(
                remarks.VANISHED_SCALE, entry, halvings.has_hit_bottom(numbers), shape.words
            )
        is_record = shape.layout.measures and _counts(entry, self._has_loss)
        is_held_out = line == self._held_out_line and self._has_loss and _is_lone_loss(entry)
        is_record &= not is_held_out
        if not shape.is_dump:
            self._see_nans(entry, shape, numbers, is_record)
            self._notes.silence.see(entry, self._has_place_for_loss(shape))
            self._notes.lines_of_values += bool(shows_values or shape.mentions_loss)
        if shape.guess and not self._has_loss:
            values = {index: number(numbers[index]) for index in shape.guess.indices()}
            guessed = shape.guess.entry(line, text, values)
            guessed.label, guessed.is_guess = shape.guess.names["loss"], True
            self._take([guessed])
        if shape.speaks_of_skips and is_record:
            self._notes.alarms.see_skips(entry, messages.shows_many_skips(text))
        elif shape.speaks_of_skips and messages.speaks_of_skips(text):
            self._notes.unread_skips += 1
            self._notes.add(f"Line {line} may tell of skips: {text.strip()[:120]}", "skips")
        if is_record:
            return [entry]
        if shape.is_validation or is_held_out:
            self._notes.loss_lines.validation += 1
        elif shape.mentions_loss and shape.is_other:
            self._notes.loss_lines.other += 1
        elif shape.mentions_loss:
            self._notes.not_understood(line, text.strip())
        elif not shape.is_bar or shape.bar_is_training:
            self._nearby.see(entry)
        return []

    def _has_place_for_loss(self, shape: Shape) -> bool:
        """A line may begin as the last with a loss did, and go on with "None"."""
        if shape.layout.losses:
            self._lead = shape.lead
        return bool(self._lead) and shape.lead.startswith(self._lead)

    def _see_nans(self, entry: Entry, shape: Shape, numbers: list[str], is_record: bool) -> None:
        """Another loss must not blow up. Any other NaN counts if it is new, or has an alarm."""
        alarms, kind = self._notes.alarms, shape.words
        nans = []
        if "a" in "".join(numbers).lower():
            judged = shape.layout.judged
            nans = [n for n, x in enumerate(numbers) if "a" in x.lower() and n not in judged]
        shape.usual_nans = min(shape.usual_nans, len(nans))
        is_loss = False
        for place, index in enumerate(shape.other_losses):
            other = number(numbers[index])
            is_loss |= not math.isfinite(other) or alarms.has_blown_up(
                (kind, place), other, entry.loss
            )
        if is_loss or len(nans) > shape.usual_nans:
            alarms.see(kind, entry, is_minor=not is_loss)
        elif not is_record and remarks.speaks_of_nan(entry.text):
            if not messages.is_source_code(entry.text):
                alarms.see(remarks.WORDS, entry)
        elif alarms.streaks:
            alarms.answer(kind)


def _is_lone_loss(entry: Entry) -> bool:
    """A finite one, with no counter."""
    return (
        entry.step is entry.epoch is None and entry.loss is not None and math.isfinite(entry.loss)
    )


def _exact_zeros(entry: Entry, shape: Shape, numbers: list[str]) -> tuple[str, ...]:
    """A "0.0" and a "0.00e+00" are 0, but a "0.0000" is any small value."""
    places = shape.layout.places
    shown = (role for role in entry.exact_zeros if role in places)
    return tuple(role for role in shown if not _ROUNDED.fullmatch(numbers[places[role]]))


def _counts(entry: Entry, has_begun: bool) -> bool:
    """With no step or loss, a scale is a setting and "skipped" may be about anything."""
    if entry.trainer is trainers.DEEPSPEED_FUSED:  # its lines are all messages
        return False
    if entry.loss is None and entry.step is None:
        is_low = has_begun and (entry.loss_scale or 1) < 0.25  # which no one sets in mid-run
        entry.loss_scale = entry.loss_scale if is_low else None
        entry.skipped = entry.skipped_so_far = None
        return entry.grad_norm is not None or is_low
    return True
