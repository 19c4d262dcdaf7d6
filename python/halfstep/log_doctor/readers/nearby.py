"""Gives a line that has no counter the step or the epoch of a line near it."""

import re
from collections.abc import Callable

from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.trainers import HALFSTEP

_OPTIMIZER = re.compile(r"\[(optimizer \d{1,15})\] halfstep:")
_MAX_BARS = 64


class Nearby:
    def __init__(self, take: Callable[[list[Entry]], object]) -> None:
        self._take = take
        self.wiped = False  # a bar has just been erased
        self.fold = ""  # of a cross-validation, as its heading names it
        self._epoch: float | None = None
        # Counts that no loss has taken yet. Evaluation has a bar of its own, with another total.
        self._fresh: dict[int | None, Entry] = {}
        self._total: int | None = None
        self._running: tuple[str, int | None] = "", None  # the loss and total of a bar
        self._last_epoch = 0.0
        self._held: list[Entry] = []

    def see(self, entry: Entry) -> None:
        """Takes note of a line that has counters and nothing else."""
        if entry.in_bar and self._held and self._total in (None, entry.total):
            self._borrow(self._held[0], entry)
        self.release()
        if entry.epoch is not None and entry.trainer.name != "deepspeed":
            self._epoch = entry.epoch
        if entry.step is not None and (entry.in_bar or entry.counter in ("step", "batch")):
            if len(self._fresh) >= _MAX_BARS:
                self._fresh.clear()
            self._fresh.pop(entry.total, None)
            self._fresh[entry.total] = entry

    def release(self) -> None:
        if self._held:
            self._take(self._held)
        self._held, self.wiped = [], False

    def pass_on(self, entries: list[Entry]) -> None:
        wiped = self.wiped
        self.release()
        for entry in entries:
            self._complete(entry)
        # tqdm wipes its bar, prints, and redraws it. Only the redrawn one is never behind.
        if wiped and entries[0].series and entries[0].counter == "nearby":
            self._held = entries
        else:
            self._take(entries)

    def _complete(self, entry: Entry) -> None:
        if entry.trainer is HALFSTEP:
            match = _OPTIMIZER.search(entry.text)
            entry.engine = match[1] if match else "optimizer 1"
        if entry.series and entry.counter == "nearby" and entry.epoch is self._epoch is None:
            entry.run = entry.run or self.fold  # with no count, nothing else shows a new run
        if not entry.series:
            if entry.step is not None:
                self.see(entry)
            elif bars := [count for count in self._fresh.values() if count.in_bar]:
                entry.nearby_step = (bars[-1].step or 0) + 1
            return
        has_own_epoch = entry.epoch is not None
        if not has_own_epoch and not entry.in_table and entry.counter != "step":
            entry.epoch = self._epoch
        is_finished = entry.in_bar and entry.step == entry.total
        if entry.in_bar and not is_finished:
            self._running = entry.series, entry.total
        if entry.counter != "nearby" and (
            not is_finished or self._running == (entry.series, entry.total)
        ):
            if not has_own_epoch and entry.total and not entry.in_table:
                entry.epoch = self._epoch
            return
        is_whole = entry.epoch is not None and not entry.epoch % 1
        is_whole &= entry.trainer.name != "huggingface"
        if entry.counter != "nearby":  # a bar that is seen only when finished sums up its epoch
            entry.counter, entry.step = "epoch", int(entry.epoch or 0) if is_whole else None
            entry.in_bar = is_whole
        elif is_whole and (has_own_epoch or not self._fresh):
            entry.counter, entry.step = "epoch", int(entry.epoch or 0)
        elif not entry.in_table:
            if (entry.epoch or 0) < self._last_epoch:  # a new run, with a bar of its own
                self._total = None
            self._last_epoch = entry.epoch or 0
            if self._fresh:
                self._borrow(entry, self._fresh.get(self._total) or self._likeliest())
            self._fresh.clear()

    def _likeliest(self) -> Entry:
        """The latest count. But of the bars that are running, training's is the longest."""
        counts = list(self._fresh.values())
        running = [each for each in counts if each.in_bar and each.step != each.total]
        if not running or not counts[-1].in_bar:
            return counts[-1]
        return max(reversed(running), key=lambda each: each.total or 0)

    def _borrow(self, entry: Entry, count: Entry) -> None:
        if entry.step is None or entry.total != count.total or (count.step or 0) > entry.step:
            entry.step, entry.total = count.step, count.total
        self._total = count.total
