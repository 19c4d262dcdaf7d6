"""Reads the lines that a training loop prints: its records, its counters and its messages."""

import math
import re
from collections.abc import Callable

from halfstep.log_doctor import remarks, trainers
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import Notes
from halfstep.log_doctor.readers import hints, messages
from halfstep.log_doctor.readers.columns import note_names
from halfstep.log_doctor.readers.halvings import Halvings
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.readers.nearby import Nearby
from halfstep.log_doctor.readers.numbers import MAX_ANALYSED, number, split
from halfstep.log_doctor.readers.shapes import Shape, analyse, words_in
from halfstep.log_doctor.readers.upcoming import Upcoming

HEADER_HINT = re.compile(
    r"loss|norm|scale|value|gpu_mem|nll|xent|entropy|mse|cost|objective|ppl|perplexity"
)
# Both are matched in lower case, which is several times faster than ignoring it.
_HINT = re.compile(
    rf"step|it|epoch|batch|nan|patience|trl|tel|avg|/ *\d|\[\d"
    rf"|{HEADER_HINT.pattern}|{messages.HINT}"
)
_VALUE = re.compile(r"[.nN]")  # in a number that is no count
_NAME = re.compile(r"[A-Za-z][\w/.-]*\w")
_ROUNDED = re.compile(r"0\.00+")
# With whether its words could announce a skip or a stop, and the watch on its other numbers.
_Known = tuple[Shape, bool, Halvings]
_MAX_SHAPES = 4096


class Prints:
    """`take` gets the guessed losses, and `take_header` each line that may head a table."""

    def __init__(
        self,
        notes: Notes,
        given: Given,
        take: Callable[[list[Entry]], object],
        take_header: Callable[[str], bool],
        nearby: Nearby,
        upcoming: Upcoming,
    ) -> None:
        self.has_loss = False  # in any kind of line so far
        self.held_out_line = 0  # the one below a heading such as "Test error:"
        self._notes, self._given, self._take, self._take_header = notes, given, take, take_header
        self._nearby, self._upcoming = nearby, upcoming
        self._shapes: dict[tuple[str, ...], _Known] = {}
        self._messages = messages.Messages(notes)
        self._lead = ""

    def knows(self, gaps: list[str]) -> bool:
        return tuple(gaps) in self._shapes

    def stands_alone(self, rest: str, in_table: bool) -> bool:
        """Whether the rest of a line needs no count before it, so that the number is a rank."""
        if rest.lstrip().startswith(("{", "[rank", "[default")):
            return True
        gaps, numbers = split(rest)
        shape, may_be_message, _ = self._shapes.get(tuple(gaps)) or self._learn(rest, gaps, numbers)
        layout = shape.layout
        if may_be_message or layout.trainer.name or "step" in layout.places:
            return True
        return in_table and not layout.losses

    def _learn(self, whole: str, gaps: list[str], numbers: list[str]) -> _Known:
        text, guessing = whole[:MAX_ANALYSED], not self.has_loss
        shape = analyse(text, gaps, numbers, self._given, guessing, self._upcoming.rows_like)
        shape.words = words_in(gaps)
        shape.lead = "#".join(gaps[: min(shape.layout.losses, default=len(gaps)) + 1])
        note_names(shape.layout, self._given, self._notes)
        if self._given:
            self._notes.see_names(_NAME.findall(text))
        self._notes.has_last_state_only |= shape.layout.trainer is trainers.LIGHTNING_RICH
        # A trainer that is known may tell one skip in three lines, of which two seem unread.
        is_known = shape.is_dump or shape.layout.trainer.name
        shape.speaks_of_skips = not is_known and hints.could_speak_of_skips(text)
        may_be_message = not shape.is_dump and messages.could_announce(text)
        known = shape, may_be_message, Halvings(numbers, shape.indices)
        shows_values = shape.layout.losses or shape.is_validation or shape.is_dump
        may_be_header = not shows_values and (self._given or HEADER_HINT.search(text.lower()))
        if may_be_header and self._take_header(whole):
            shape.mentions_loss = False
            shape.speaks_of_skips &= ", " in text  # a sentence may pass for a header
        elif len(text) < MAX_ANALYSED // 4:
            if len(self._shapes) >= _MAX_SHAPES:
                self._shapes.clear()
            self._shapes[tuple(gaps)] = known
        return known

    def read(self, line: int, whole: str) -> list[Entry]:
        whole = whole.replace("\u00a0", " ")  # as a paste from a web page has
        text = whole[:MAX_ANALYSED]
        gaps, numbers = split(text)
        key = tuple(gaps)
        known = self._shapes.get(key)
        shows_values = not self.has_loss and _VALUE.search(" ".join(numbers))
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
        is_record = shape.layout.measures and _counts(entry, self.has_loss)
        is_held_out = line == self.held_out_line and self.has_loss and _is_lone_loss(entry)
        is_record &= not is_held_out
        if not shape.is_dump:
            self._see_nans(entry, shape, numbers, is_record)
            self._notes.silence.see(entry, self._has_place_for_loss(shape))
            self._notes.lines_of_values += bool(shows_values or shape.mentions_loss)
        if shape.guess and not self.has_loss:
            values = {index: number(numbers[index]) for index in shape.guess.indices()}
            guessed = shape.guess.entry(line, text, values)
            guessed.label, guessed.is_guess = shape.guess.names["loss"], True
            self._take([guessed])
        if shape.speaks_of_skips and is_record:
            self._notes.alarms.see_skips(entry, hints.shows_many_skips(text))
        elif shape.speaks_of_skips and not shape.is_validation and hints.speaks_of_skips(text):
            self._notes.unread_skips += 1
            self._notes.last_unread_skip = line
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
