"""Tells a running total of skips from the count of one interval, by how it moves."""

from halfstep.log_doctor.entry import Entry


class SkipCounts:
    """For the entries of one series, in order."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._step = self._count = self._total = 0
        self._among: int | None = None
        self._is_total: bool | None = None  # once the log has shown it

    def settle(self, entry: Entry, step: int) -> None:
        """Makes a running total of any count that is more than a flag."""
        count = entry.skip_count if entry.skipped is None else entry.skipped
        if count is None or entry.skipped_so_far is not None or entry.stopped:
            return
        is_flag = count <= 1 and entry.skip_count is None
        if entry.counter in ("epoch", "nearby") and entry.step in (None, entry.epoch):
            # The steps that it is counted among are not known.
            entry.skipped = count if is_flag else None
            return
        if step < self._step:
            self._begin()
        steps = max(1, step - self._step)
        if count < self._count or (entry.skipped_among or 0) == self._among:
            self._is_total = False
        elif count > steps and self._step:
            self._is_total = True
        elif self._is_total is None and count == self._count > 0 and not is_flag:
            self._is_total = not count == steps > 1  # or else every step is skipped
        is_total = not is_flag if self._is_total is None else self._is_total
        self._total = count if is_total else self._total + count
        if not is_flag:
            entry.skipped, entry.skipped_so_far = None, self._total
        self._step, self._count, self._among = step, count, entry.skipped_among
