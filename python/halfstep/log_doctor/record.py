"""What a log says of one step of a run."""

import math
import operator
from dataclasses import dataclass

from halfstep.log_doctor.entry import Entry

_MAX_QUOTE = 1000
_MEASURES = ("loss", "grad_norm", "loss_scale", "sample_size", "lr")
_OF_LOSS = ("accuracy", "cross_entropy", "term_weight")
_OF_STEP = ("skipped", "stopped", "nearby_step", "epoch", "exact_zeros")
_copied = operator.attrgetter(*_MEASURES, *_OF_STEP, *_OF_LOSS)


@dataclass(slots=True)
class Record:
    """It covers `span` steps, of which `skipped` were skipped. `History.add` has the rest."""

    tag: int
    line: int
    text: str
    step: int | None
    loss: float | None
    grad_norm: float | None
    loss_scale: float | None
    sample_size: float | None
    lr: float | None
    skipped: int | None
    gave_up: bool
    nearby_step: int | None
    epoch: float | None
    exact_zeros: tuple[str, ...]
    accuracy: float | None
    cross_entropy: float | None
    term_weight: float | None
    span: int = 1

    @staticmethod
    def of(entry: Entry, step: int | None) -> "Record":
        return Record(entry.tag, entry.line, entry.text[:_MAX_QUOTE], step, *_copied(entry))

    def join(self, other: "Record", newer_wins: bool = False, nan_wins: bool = True) -> None:
        """Takes in another line of the same step."""
        for name in _MEASURES:
            old, new = getattr(self, name), getattr(other, name)
            if new is None:
                continue
            differs = old is not None and math.isfinite(old) != math.isfinite(new)
            if old is None or (math.isfinite(new) != nan_wins if differs else newer_wins):
                setattr(self, name, new)
                if name == "loss" and not self.skipped:
                    for beside in ("tag", "line", "text", *_OF_LOSS):
                        setattr(self, beside, getattr(other, beside))
        if other.skipped is not None and (self.skipped is None or other.skipped > self.skipped):
            self.skipped, self.span = other.skipped, other.span
        self.epoch = other.epoch if self.epoch is None else self.epoch
        self.gave_up |= other.gave_up
