"""Undoes what some trainers do to a loss or a norm before they log it."""

import math
import re

from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.record import Record
from halfstep.log_doctor.skip_counts import SkipCounts

_ROUNDING = 0.001  # of fairseq's means
_FP16_SCALE = re.compile(r"(?i)fp16[ _](?:grad|loss)[ _]scale")


class _EpochMeans:
    """Through 0.9, fairseq logs means since the epoch began, which hide a blow-up."""

    def __init__(self) -> None:
        self._epoch: float | None = None
        self._start = self._step = 0
        self._means: list[float | None] = [None, None]
        self._values: list[float | None] = [None, None]
        self._disproved = False  # forks log each interval's own values in the same layout

    def undo(
        self, epoch: float | None, batch: float | None, step: int, means: list[float | None]
    ) -> list[float | None]:
        """The means over the updates since the last line."""
        if self._disproved:
            return means
        if epoch != self._epoch or step < self._step:
            ended = self._step if self._epoch is not None and step > self._step else 0
            self._start = ended if batch is None else max(ended, step - int(batch) - 1)
            self._values = means
        elif step > self._step:
            weight = (self._step - self._start) / (step - self._step)
            self._values = [
                self._since(old, new, weight) for old, new in zip(self._means, means, strict=True)
            ]
        self._epoch, self._step, self._means = epoch, step, means
        return means if self._disproved else self._values

    def _since(self, old: float | None, new: float | None, weight: float) -> float | None:
        if old is None or new is None or not math.isfinite(old + new):
            return new
        if abs(new - old) < 1.5 * _ROUNDING:  # may be rounding, which the weight would magnify
            return new
        value = new + (new - old) * weight
        self._disproved |= value < -2 * weight * _ROUNDING and min(old, new) > 0
        return value if value > 0 else new


def undo_partial_mean(first: Record, next_step: int, next_loss: float) -> None:
    """Many loops log at step 0 too, and divide that one batch's loss by a whole interval."""
    if first.loss and first.loss < 0.5 and first.step in (0, 1) and next_step >= 10:
        whole = first.loss * (next_step - first.step)
        first.loss = whole if 0.7 * next_loss < whole < 5 * next_loss else first.loss


class Corrections:
    """For the entries of one series, in order."""

    def __init__(self) -> None:
        self._means = _EpochMeans()
        self.skips = SkipCounts()
        self._loss = math.nan
        self._norm: float | None = None
        self._had_scale = self._scale_fell = self._has_fallen = False
        self._scale = 0.0

    def _rounded_from(self, shown: float) -> float | None:
        """The scale below 1, within one move of the last, that would be printed so."""
        moves = (0.5, 1, 2) if self._scale_fell else (1, 2, 0.5)
        near = (self._scale * move for move in moves if 0 < self._scale * move < 1)
        return next((x for x in near if shown in (round(x, n) for n in range(1, 5))), None)

    def _unround_scale(self, entry: Entry) -> None:
        """A scale that halves at each step goes on as 0.5, 0.2, 0.1, 0.1, 0.0 with one decimal."""
        shown = entry.loss_scale if entry.odd_scale is None else entry.odd_scale
        if shown is None or entry.trainer.rounds_scale:
            return
        if shown == 0:
            entry.loss_scale = 0.0 if self._had_scale or _FP16_SCALE.search(entry.text) else None
        elif self._has_fallen and (exact := self._rounded_from(shown)):
            entry.loss_scale = exact
        if entry.loss_scale is not None:
            self._scale_fell, self._scale = entry.loss_scale < self._scale, entry.loss_scale
            self._has_fallen |= self._scale_fell

    def apply(self, entry: Entry, step: int) -> None:
        trainer, norm = entry.trainer, entry.grad_norm
        if trainer.name in ("", "lightning", "huggingface"):  # whose metrics the user names
            self.skips.settle(entry, step)
        if trainer.logs_epoch_means:
            means = self._means.undo(entry.epoch, entry.batch, step, [entry.loss, norm])
            entry.loss, entry.grad_norm = means
            entry.cross_entropy = None  # its perplexity is such a mean too
        if trainer.logs_nan_as_zero and entry.loss == 0 and not self._loss < 0.01:
            # In place of a norm that is not finite, DeepSpeed reports the root of a small count.
            has_gradients = norm and norm != self._norm and round(norm * norm, 3) not in (1, 2, 3)
            entry.loss = entry.loss if has_gradients and math.isfinite(norm or 0) else math.nan
        self._had_scale |= entry.loss_scale not in (None, 1)
        before = self._scale
        self._unround_scale(entry)
        # A flag tells of its own step, and the scale of all those since the last line.
        is_flag = entry.series and not trainer.name and entry.skipped in (0, 1)
        if is_flag and 0 < self._scale < 0.7 * before / (2 if entry.skipped else 1):
            entry.skipped = None
        # Megatron-LM prints the scale after the loss, so a line that shows it is not cut too soon.
        is_applied = entry.skipped == 0 or (entry.skipped is None and entry.loss_scale == 1)
        if not self._had_scale and (trainer.omits_nan_loss or entry.skipped_so_far is not None):
            entry.loss_scale = None  # Megatron-LM and halfstep print 1 where there is no scaler
        # After a finite loss, the C rules take its absence beside a NaN norm for a NaN.
        has_no_norm = norm is None or (math.isnan(norm) and math.isnan(self._loss))
        is_bare = entry.loss is None and has_no_norm and is_applied
        if trainer.omits_nan_loss and is_bare and not self._had_scale:
            entry.loss = math.nan
        # An epoch's mean norm is not finite if fp16 skipped one step in it.
        if entry.counter == "epoch" and norm is not None and not math.isfinite(norm):
            entry.grad_norm = None if entry.loss else norm
        if entry.loss is not None:
            self._loss = entry.loss
        self._norm = norm
