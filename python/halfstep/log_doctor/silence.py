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
        self._rows = 0

    def _count(self, entry: Entry) -> tuple[str, float]:
        if entry.counter == "step" and entry.step is not None:
            return "step", entry.step
        if entry.epoch is not None:
            return "epoch", entry.epoch
        if entry.in_table and entry.series:
            self._rows += 1
            return "row", self._rows
        return "", 0

    def see(self, entry: Entry) -> None:
        unit, count = self._count(entry)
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
        return Diagnosis("unclear", None if self._unit == "row" else int(count), evidence, _ADVICE)
