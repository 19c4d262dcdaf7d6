"""One kind of line, such as "iter 10: loss 2.3", with what other lines say of the same steps."""

import math
from collections import deque
from collections.abc import Callable, Iterable

from halfstep.log_doctor.corrections import Corrections, undo_partial_mean
from halfstep.log_doctor.echoes import OverflowEchoes
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import LogError
from halfstep.log_doctor.record import Record
from halfstep.log_doctor.run import Run
from halfstep.log_doctor.steps import StepCount
from halfstep.log_doctor.trainers import Trainer

_EPOCH_STEPS = 1000  # spans that stand in for those that the log does not show
_INTERVAL_STEPS = 300
_RANK_LAG = 16  # records that one rank's output may trail another's by
_MAX_WAITING = 4096
_MAX_REPLAYS = 100  # restarts that inherit the steps before their checkpoint


class Track:
    def __init__(
        self, first: Entry, heard: Iterable[Entry], on_end: Callable[["Track", Run], object]
    ) -> None:
        self.first = first  # which says what kind of line this is
        self.name = first.run or first.engine
        self.label = first.label
        self.run = Run(is_gan=first.discriminator_loss is not None)
        self.count = StepCount()
        self.lines = self.restarts = 0
        self.has_counted_steps = False
        self._on_end = on_end
        self.corrections = Corrections()
        self._recent: deque[tuple[int, float | None]] = deque(maxlen=_RANK_LAG)
        self._text = ""
        self._backward = 0
        # Other lines wait for the next of its own, which shows whether they count steps alike.
        self._waiting = list(heard)
        self._counts_alike = first.counter != "epoch"
        self._begin()

    @property
    def counts_steps(self) -> bool:
        """The run's own, and not epochs or lines."""
        return self.first.counter != "epoch" and not self.has_counted_steps

    def _begin(self) -> None:
        self._step = -1  # of the latest record, its own or not
        self._scale: float | None = None
        self._echoes = OverflowEchoes()
        self._skips = 0
        self._counters: dict[Trainer, tuple[int, int, int]] = {}  # its step, its count, and ours

    def hear(self, entry: Entry) -> None:
        """Takes a line of another kind: a message, a norm, or an engine's count of skips."""
        self._waiting.append(entry)
        if len(self._waiting) > _MAX_WAITING:
            self._place_waiting(None)

    def add(self, entry: Entry) -> bool:
        """Takes a line of its own kind. Returns whether it is new, and not a repeat."""
        run, last = self.run, self.run.last_step
        is_copy, self._text = entry.text == self._text, entry.text
        shown_before = self.count.shown
        if entry.in_bar and entry.step == 0 and shown_before:
            return False  # a bar that is reset still shows its last loss, and perhaps its old title
        step = last + 1 if entry.step is None else self.count.of(entry, entry.step)
        is_counted = entry.step is None
        if entry.counter == "nearby" and step <= last and (entry.step or 0) >= (shown_before or 0):
            step, is_counted = last + 1, True  # the bar that it was taken from is stale
        if is_counted:
            is_redrawn = entry.total and entry.line == run.last_line
            if is_copy or (is_redrawn and entry.loss == self._recent[-1][1]):
                return False
            step, self.has_counted_steps = max(step, 1), True
        elif step <= last and entry.stopped:
            self.hear(entry)
            return True
        elif step == last and not self._is_further_batch(entry):
            return self._join(entry, step)
        elif step < last:
            if (entry.cut_off and entry.loss is None) or self._is_lagging(entry, step):
                self.count.shown = shown_before
                return False
            self._restart(entry, step)
        elif entry.in_bar and self._is_stale(entry):
            return False
        if entry.trainer.counts_updates and step == 0:
            return False
        self._recent.append((step, entry.loss))
        had_skips = self._skips
        if self._waiting:
            self._place_waiting(step)
        self.corrections.apply(entry, step)
        if not run.count and run.latest and entry.loss:
            undo_partial_mean(run.latest, step, entry.loss)
        record = self._reconciled(entry, step)
        shows_update = self._skips == had_skips or math.isfinite(entry.grad_norm or math.nan)
        if entry.counter == "epoch" or (is_counted and shows_update):
            span = _EPOCH_STEPS if entry.counter == "epoch" else _INTERVAL_STEPS
            record.span = max(record.span, span if record.skipped is None else 1)
        self._append(record)
        self.run.note_own(entry.line, step)
        self._backward = 0 if self.run is run else self._backward + 1
        self.lines += entry.loss is not None
        return True

    def _is_further_batch(self, entry: Entry) -> bool:
        """A loop may log many losses under one step or epoch."""
        previous = self._recent[-1][1]
        seen = [repr(loss) for step, loss in self._recent if step == self.run.last_step]
        if entry.in_bar or None in (previous, entry.loss) or repr(entry.loss) in seen:
            return False
        if entry.trainer.format == "tensorboard" or (
            entry.counter == "epoch" and not entry.in_table
        ):
            return True
        return not entry.trainer.name and math.isfinite((previous or 0) + (entry.loss or 0))

    def _is_stale(self, entry: Entry) -> bool:
        """A bar goes on showing a loss until the next is logged."""
        is_same = bool(self._recent and entry.loss and entry.loss == self._recent[-1][1])
        return is_same and entry.counter != "epoch"

    def _join(self, entry: Entry, step: int) -> bool:
        latest = self.run.latest
        if latest is None or latest.step != step:
            return False
        is_new = latest.loss is None and entry.loss is not None
        if is_new or not entry.trainer.name or entry.trainer.name == "lightning":
            self._recent[-1] = (step, entry.loss if entry.in_bar or is_new else self._recent[-1][1])
            record = Record.of(entry, step)
            is_redrawn = entry.in_bar and not self.corrections.skips.is_new_flag(entry)
            record.skipped = None if is_redrawn else record.skipped or None
            latest.join(record, entry.in_bar, nan_wins=not entry.fills_gaps)
        self.lines += is_new
        self.run.last_line = entry.line if entry.loss is not None else self.run.last_line
        return is_new

    def _is_lagging(self, entry: Entry, step: int) -> bool:
        if entry.in_table and not entry.rank and step != self.run.last_step - 1:
            return False
        seen = [loss for earlier, loss in self._recent if earlier == step]
        from_scratch = step == self.run.first_step and len(self._recent) > _RANK_LAG // 2
        earlier = [each for each, _ in self._recent if each < self.run.last_step]
        if seen and step == earlier[-1] and not from_scratch:
            return True
        return not from_scratch and repr(entry.loss) in map(repr, seen)

    def _reconciled(self, entry: Entry, step: int | None) -> Record:
        """Skips may be told twice: by a counter, and each by a line of its own."""
        record = Record.of(entry, step)
        trainer, scale = entry.trainer, entry.loss_scale
        if entry.cut_off and entry.text[-1:].isdigit() and (scale or 0) < 0.49 * (self._scale or 0):
            record.loss_scale = None  # "16384", cut after its first digit
        if trainer.rounds_scale and scale == 0 and self._scale is not None and self._scale < 0.001:
            record.loss_scale = self._scale
        if trainer.counts_updates and step is not None:
            record.skipped = 0
        if step is None or trainer.counts_updates:
            return record
        if entry.stopped and entry.skipped:  # how many in a row, of which some had no line
            record.span = max(1, min(entry.skipped, step - max(self._step, 0)))
            record.skipped = record.span
            return record
        is_counter = entry.skipped_so_far is not None or trainer.omits_nan_loss
        if not is_counter or entry.stopped:
            record.span = max(1, record.skipped or 0)
            return record
        known = self._counters.get(trainer)
        since, so_far, ours = known or (0, 0, 0)
        if entry.skipped_so_far is None:
            new = entry.skipped
            record.span = step - since if known else (new or 0) + bool(entry.loss)
        else:
            new, so_far = max(0, entry.skipped_so_far - so_far), entry.skipped_so_far
            record.span = step - since
            if not known and 10 * new < step and step > 100:
                new = 0  # occasional ones, from before this excerpt
        record.span = max(record.span, 1)
        if new is not None and new >= record.span:
            record.loss, record.grad_norm = record.loss or None, None  # printed as 0, if at all
        told = self._skips - ours
        record.skipped = new if new is None or not told else max(0, new - told) or None
        self._counters[trainer] = (step, so_far, self._skips + (record.skipped or 0))
        return record

    def _append(self, record: Record) -> None:
        latest = self.run.latest
        is_same_step = latest is not None and latest.step == record.step == self._step
        if latest and is_same_step and None in (record.loss, latest.loss):
            before = latest.skipped or 0
            latest.join(record)
            self._skips += (latest.skipped or 0) - before
            return
        self._skips += record.skipped or 0
        self._step = self._step if record.step is None else record.step
        self._scale = record.loss_scale or self._scale
        self.run.add(record)

    def _place_waiting(self, next_step: int | None) -> None:
        waiting, self._waiting = self._waiting, []
        for index, entry in enumerate(waiting):
            step = entry.step
            if step is not None:
                if next_step is not None and step == next_step + 1 and self._counts_alike:
                    self._waiting = waiting[index:]  # one counts from 0, and the other from 1
                    return
                if next_step is not None and self.first.counter != "epoch":
                    self._counts_alike = self._step - 1 <= step <= next_step
                if not self._counts_alike or step < self._step:
                    if not entry.stopped:
                        continue
                    step = None
            self._place(entry, step, next_step)

    def _place(self, entry: Entry, step: int | None, next_step: int | None) -> None:
        record = self._reconciled(entry, step)
        if entry.stopped and step is None:
            record.skipped = None
        elif not entry.stopped and self.first.series:
            record.loss = None  # an engine's may be another quantity
            # Beside no loss, a norm that is not finite would stand for a NaN loss.
            record.grad_norm = None if record.skipped else record.grad_norm
        scale = record.loss_scale
        if step is None and record.skipped and self._echoes.is_echo(scale, self._step):
            return
        near = entry.nearby_step or -1
        shares_bar = (
            self.first.series and self.first.counter == "nearby" and not self.has_counted_steps
        )
        if (
            shares_bar
            and step is None
            and record.skipped
            and self._step < near <= (next_step or near)
        ):
            record.step = near
        is_remark = record.skipped is None and not record.gave_up and not scale
        if step is not None or not is_remark:
            self._append(record)
        elif self.run.latest:  # a norm on a line of its own
            self.run.latest.join(record)

    def _take_next_attempt(self) -> list[Entry]:
        """Removes the lines that a new attempt printed before its first of this kind."""
        start, scale, step = len(self._waiting), self._scale, self._step
        for index, entry in enumerate(self._waiting):
            if entry.step is not None and entry.step < step - 1 and not entry.stopped:
                start = index if start == len(self._waiting) else start
            elif entry.loss_scale and scale and entry.loss_scale > 4 * scale:
                start = index
            elif entry.stopped:
                start = index + 1
            scale, step = entry.loss_scale or scale, max(step, entry.step or 0)
        taken = self._waiting[start:]
        del self._waiting[start:]
        return taken

    def _restart(self, entry: Entry, step: int) -> None:
        if entry.in_table and self._backward and self.run.first_step == self.run.last_step:
            raise LogError(f"its steps run backward, as on line {entry.line}. Sort it by step.")
        taken = self._take_next_attempt()
        self._place_waiting(None)
        old, self.restarts = self.run, self.restarts + 1
        self.run = old.resumed_at(step) if self.restarts <= _MAX_REPLAYS else Run(old.is_gan)
        self._on_end(self, old)
        self._waiting = taken
        self._recent.clear()
        self._begin()

    def finish(self) -> None:
        taken = self._take_next_attempt()
        self._place_waiting(None)
        # A new attempt that has only begun does not hide how the last one ended.
        if taken and self.run.diagnose().verdict in ("healthy", "unclear"):
            self._waiting = taken
            self._place_waiting(None)
        self._on_end(self, self.run)
