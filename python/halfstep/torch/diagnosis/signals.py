"""Tells a leap in the loss or the gradient norm from a run's usual noise."""

import math
import sys
from dataclasses import dataclass

_MEMORY = 10  # steps that a running mean looks back
_NORM_LEAP = 10.0
_SPREADS = 8.0
_SIGNED_CAUTION = 100.0


@dataclass
class Levels:
    """What is usual for a run. Each level is also judged against the highest that it has been, so
    that a run that has converged to almost nothing may wobble."""

    losses: int = 0
    loss: float = 0.0
    spread: float = 0.0  # the mean distance from `loss`
    highest_loss: float = 0.0  # in magnitude
    signed: bool = False  # it has been negative, so its size means little, as in a Wasserstein GAN
    norms: int = 0
    log_norm: float = 0.0
    highest_norm: float = 0.0

    def is_possible(self) -> bool:
        """For levels from a checkpoint."""
        sizes = (self.losses, self.spread, self.highest_loss, self.norms, self.highest_norm)
        finite = all(abs(value) <= sys.float_info.max for value in vars(self).values())
        return finite and min(sizes) >= 0 and self.log_norm <= math.log(sys.float_info.max)

    def add(self, loss: float | None, norm: float) -> None:
        if loss is not None and math.isfinite(loss):
            self.losses += 1
            self.signed |= loss < 0
            share = 1 / min(self.losses, _MEMORY)
            if self.losses > 1:
                distance = abs(loss - self.loss)
                self.spread += (distance - self.spread) / min(self.losses - 1, 3 * _MEMORY)
            self.loss += share * (loss - self.loss)
            self.highest_loss = max(self.highest_loss, abs(self.loss))
        if 0 < norm < math.inf:
            self.norms += 1
            self.log_norm += (math.log(norm) - self.log_norm) / min(self.norms, _MEMORY)
            self.highest_norm = max(self.highest_norm, math.exp(self.log_norm))

    def leap(self, loss: float | None, norm: float) -> str | None:
        """Words for it, if there is one. An infinite loss alone may be a sum in fp16."""
        if self.losses >= _MEMORY and loss is not None and math.isfinite(loss):
            size = max(abs(self.loss), self.highest_loss / 2) * _caution(self.losses / 2)
            size *= _SIGNED_CAUTION if self.signed else 1
            if loss - self.loss > max(size, _SPREADS * self.spread):
                return f"the loss leapt from {self.loss:.3g} to {loss:.3g}"
        if self.norms and math.inf > norm > _NORM_LEAP * self.highest_norm * _caution(self.norms):
            return f"the gradient norm leapt from {math.exp(self.log_norm):.3g} to {norm:.3g}"
        return None


def _caution(samples: float) -> float:
    """The first few steps say little of what is usual."""
    return max(1.0, _MEMORY / samples)
