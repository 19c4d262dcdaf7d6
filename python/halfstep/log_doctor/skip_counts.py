"""Tells a running total of skips from a flag and from the count of one interval."""

import math

from halfstep.log_doctor.entry import Entry


class SkipCounts:
    """For the entries of one series, in order."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._step = self._count = self._total = 0
        self._among: int | None = None
        self._scale: float | None = None
        self._is_total: bool | None = None  # once the log has shown it
        # The step since which a count of 1 was taken for a total, though it may be a flag.
        self.in_doubt_from: int | None = None

    def is_new_flag(self, entry: Entry) -> bool:
        may_be_total = entry.skipped_is_number and self._count and self._is_total is not False
        return entry.skipped == 1 and not may_be_total

    def _was_skipped(self, entry: Entry) -> bool | None:
        """As far as the rest of its line shows."""
        scale, norm = entry.loss_scale, entry.grad_norm
        if not math.isfinite((entry.loss or 0) + (norm or 0)):
            return True
        if scale and self._scale:
            return scale < self._scale or scale <= 1
        return False if norm else None

    def _is_flag(self, entry: Entry, count: int, steps: int) -> bool | None:
        """None if nothing shows it."""
        if count > 1 or entry.skip_count is not None:
            return False
        if not entry.skipped_is_number or self._is_total is not None:
            return True
        if self._count:
            return self._was_skipped(entry)
        return count > 0 and steps > 1  # or else a total says the same, and may go on

    def _learn(self, entry: Entry, count: int, step: int) -> None:
        steps = max(1, step - self._step)
        may_be_flag = count <= 1 and entry.skip_count is None
        if count < self._count or (entry.skipped_among or 0) == self._among:
            self._is_total = False
        elif count > steps and self._step:
            self._is_total = True
        elif self._is_total is None and count == self._count > 0 and not may_be_flag:
            self._is_total = not count == steps > 1  # or else every step is skipped

    def settle(self, entry: Entry, step: int) -> None:
        """Makes a running total of any count that is more than a flag."""
        count = entry.skip_count if entry.skipped is None else entry.skipped
        if count is None or entry.skipped_so_far is not None or entry.stopped:
            return
        if step < self._step:
            self._begin()
        self._learn(entry, count, step)
        if entry.counter in ("epoch", "nearby") and entry.step in (None, entry.epoch):
            # The steps that it is counted among are not known, so only a flag tells anything.
            is_flag = self._is_flag(entry, count, 2) if count else entry.skip_count is None
            entry.skipped = count if is_flag else None
        elif is_flag := self._is_flag(entry, count, step - self._step):
            self._total = count if self._is_total else self._total + count
        else:
            self._total = self._total + count if self._is_total is False else count
            entry.skipped, entry.skipped_so_far = None, self._total
        if is_flag is not None:
            self.in_doubt_from = None
        elif self.in_doubt_from is None:
            self.in_doubt_from = self._step
        self._step, self._count = step, count
        self._among, self._scale = entry.skipped_among, entry.loss_scale
