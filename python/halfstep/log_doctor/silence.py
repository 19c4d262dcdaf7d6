"""Notices a log whose count goes on after its last loss. Many writers leave a NaN out."""

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.entry import Entry

_ADVICE = (
    "Pass the run's console log, which may show what this one leaves out. pandas writes a NaN as "
    'an empty cell unless it is given na_rep="nan", and many JSON writers turn it into null.'
)


class Silence:
    def __init__(self) -> None:
        self._unit = ""  # of the count on the last line with a loss
        self._heard = self._latest = self._interval = 0.0
        self._first: tuple[Entry, float] | None = None  # without a loss, and its count
        self._places = 0  # for a loss, which stand in for a count

    def _count(self, entry: Entry, has_place: bool) -> tuple[str, float]:
        if entry.counter == "step" and entry.step is not None:
            return "step", entry.step
        if entry.epoch is not None:
            return "epoch", entry.epoch
        if has_place:
            self._places += 1
            return "place", self._places
        return "", 0

    def see(self, entry: Entry, has_place: bool) -> None:
        """`has_place` says that the line has a cell or a name for the loss, with a value or not."""
        unit, count = self._count(entry, has_place)
        if entry.loss is not None:
            is_same_count = unit == self._unit
            self._interval = max(self._interval, count - self._heard) if is_same_count else 0
            self._unit, self._heard, self._latest, self._first = unit, count, count, None
        elif unit == self._unit and count != self._latest:
            if self._latest < count <= self._latest + self._interval:
                self._latest, self._first = count, self._first or (entry, count)
            elif count < self._heard and not self._first:  # an evaluation's count, or a new run's
                self._interval = 0

    def doubt(self) -> Diagnosis | None:
        """Once two losses are overdue."""
        if not self._first or self._latest < self._heard + 2 * self._interval:
            return None
        entry, count = self._first
        evidence = (
            f"From line {entry.line} the log goes on with no loss, which may stand for a NaN: "
            f"{entry.text.strip()[:120]}"
        )
        step = None if self._unit == "place" else int(count)
        return Diagnosis("unclear", step, evidence, _ADVICE)
