"""How bad one step was, as all ranks see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from halfstep.core.history import History

_NORM_CAUTION = 3  # beside a loss, the norm's logarithm must rise this many times further


@dataclass(frozen=True)
class JudgedStep:
    number: int
    skipped: bool
    loss: float | None
    norm: float | None
    badness: float  # 1 or more is bad; infinite if it failed outright
    trouble: str  # words for it, if it is bad
    overflowed: bool  # under a loss scale, and a lower one may be all that it needs
    masked: bool  # the loss was NaN and the gradients finite, as where every label is masked


def is_swing(before: float, steps: Sequence[JudgedStep]) -> bool:
    """Whether these bad steps came on smoothly, from a badness of `before`. So does the loss of a
    GAN's player, which comes back by itself. A few skips among them are the scaler's own."""
    seen = [step.badness for step in steps if step.badness < math.inf]
    return 2 * len(seen) > len(steps) and all(b - a < 1 for a, b in pairwise([before, *seen]))


def judge(
    history: History, number: int, skipped: bool, scale: float, loss: float, norm: float
) -> JudgedStep:
    """An infinite loss or norm is one that is not known."""
    nan = math.isnan(loss)
    masked = nan and not skipped and math.isfinite(norm)
    spike = history.spike(loss, norm)
    of_norm = spike.grad_norm / (_NORM_CAUTION if masked or math.isfinite(loss) else 1)
    badness = max(spike.loss, of_norm)
    if skipped or (nan and not masked):
        badness, trouble = math.inf, "the loss was NaN" if nan else "the update was skipped"
    elif spike.loss >= of_norm:
        trouble = f"the loss leapt from {spike.usual_loss:.3g} to {loss:.3g}"
    else:
        trouble = f"the gradient norm leapt from {spike.usual_grad_norm:.3g} to {norm:.3g}"
    return JudgedStep(
        number=number,
        skipped=skipped,
        loss=loss if math.isfinite(loss) else None,
        norm=norm if math.isfinite(norm) else None,
        badness=badness,
        trouble=trouble,
        overflowed=skipped and not nan and scale > 1,
        masked=masked,
    )
