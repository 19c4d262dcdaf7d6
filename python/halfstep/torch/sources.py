"""What a gradient is made of, and whether gradients have one loss scale in common."""

from collections.abc import Iterable
from enum import Enum

from halfstep.torch.scaler import Ticket

_MOST_SOURCES = 8


class Origin(Enum):
    PLAIN = "a backward pass without scaling"
    EDITED = "an edit since its backward pass"


# Empty for a gradient that is missing or zero.
Sources = tuple[Ticket | Origin, ...]


def _scale_of(source: Ticket | Origin) -> float | None:
    if isinstance(source, Ticket):
        return float(source.scale)
    return 1.0 if source is Origin.PLAIN else None


def _describe(source: Ticket | Origin) -> str:
    return f"loss scale {_scale_of(source):g}" if isinstance(source, Ticket) else source.value


def merged(earlier: Sources, later: Sources) -> Sources:
    """Of a long accumulation, one source of each scale is enough."""
    sources = tuple(dict.fromkeys(earlier + later))
    if len(sources) > _MOST_SOURCES:
        return tuple({_scale_of(s): s for s in sources}.values())[-_MOST_SOURCES:]
    return sources


def common_ticket(labelled: Iterable[tuple[Sources, str]]) -> Ticket | None:
    """The one scale of these gradients, if they have any. Raises if there is no such one."""
    labels: dict[Ticket | Origin, str] = {}
    for sources, label in labelled:
        for source in sources:
            labels.setdefault(source, label)
    if Origin.EDITED in labels:
        raise RuntimeError(
            f"{labels[Origin.EDITED]}: the gradient was edited while it still carried the loss "
            "scale, so any clipping went too far by that factor. Clip with max_grad_norm=... or "
            "hs.clip_grad_norm_, and divide with opt.multiply_grads. If the edit was meant, call "
            "opt.accept_grad_edits() after it."
        )
    first = next(iter(labels), None)
    for source, label in labels.items():
        if first is not None and source is not first and _scale_of(source) != _scale_of(first):
            raise RuntimeError(
                f"{label}: gradients from different loss scales are mixed ({_describe(first)}, and "
                f"{_describe(source)}). Call zero_grad() before each iteration's backward pass, "
                "use opt.backward for every loss, and let optimizers that accumulate from the "
                "same losses share one hs.LossScaler."
            )
    return next((source for source in reversed(labels) if isinstance(source, Ticket)), None)
