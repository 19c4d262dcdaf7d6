"""Turns a log's counters into one count of steps."""

from halfstep.log_doctor.entry import Entry

_MAX_STEP = 10**15


class StepCount:
    """A count that starts again with each epoch is added up, from the log's first epoch."""

    def __init__(self) -> None:
        self.shown: int | None = None  # as the log shows it
        self.epoch: int | None = None
        self.total: int | None = None
        self._offset = 0
        self._epoch_length = 0
        self._is_first_of_epoch = True

    def of(self, entry: Entry, shown: int) -> int:
        epoch = entry.lap
        last, self.shown = self.shown, shown
        laps = 0 if epoch is None or self.epoch is None else epoch - self.epoch
        if last is not None and not entry.trainer.counts_updates:
            starts_again = shown < last or (shown == last and self._is_first_of_epoch)
            if None in (epoch, self.epoch) and shown < last and _wraps(entry, last):
                laps = 1
            if laps > 0 and starts_again:
                self._epoch_length = max(entry.total or 0, last + (shown == 0))
            self._offset = max(0, self._offset + laps * self._epoch_length)
        self._is_first_of_epoch = last is None or laps != 0
        self.epoch, self.total = epoch, entry.total
        return min(self._offset + shown, _MAX_STEP)


def _wraps(entry: Entry, last: int) -> bool:
    """Whether a count that goes back has begun a new epoch, where no epoch shows it."""
    if entry.total is None:
        return entry.counter == "batch" and 2 * (entry.step or 0) <= last
    return entry.counter != "step" and last >= 0.7 * entry.total >= 2 * (entry.step or 0)
