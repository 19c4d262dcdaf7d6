"""Stands in for the loss where no name means one: the sum of the values beside a counter."""

import re
from collections.abc import Sequence

from halfstep.log_doctor.readers import names
from halfstep.log_doctor.readers.counters import UNIT, could_count, is_whole
from halfstep.log_doctor.readers.layout import Field, Layout
from halfstep.log_doctor.trainers import ANY

_NO_LOSS = re.compile(
    r"acc|prec|recall|top|iou|dice$|map$|ap$|auc|bleu|psnr|ssim|score|rew|return|time|sec|eta$|"
    r"elapsed|wall|speed|rate|fps|wps|ups|mem|img|image|sample|token|data|remain|hours?$|len"
)
_UNKNOWN = names.Meaning("other loss", 0)
_LONE = re.compile(r"(?i)\s*(?:\[ *|tensor\(\[?|.*loss.*)?")  # before a value that needs no counter


def validation_as_guess(known: Layout, fields: Sequence[Field]) -> Layout | None:
    """Some scripts print only their validation loss, which shows a failure as well."""
    loss = next(each for each in fields if each.meaning.role == "validation loss")
    layout = Layout(ANY, known.counter, "validation", [loss.index], dict(known.places))
    layout.names["loss"] = loss.name
    if known.counter == "nearby" and "epoch" in layout.places:
        layout.counter, layout.places["step"] = "epoch", layout.places["epoch"]
    # A count of batches is that of an evaluation, which says nothing of training.
    return layout if layout.counter in ("step", "epoch") else None


def guess(
    known: Layout, gaps: list[str], numbers: list[str], labels: list[str], scales: set[int]
) -> Layout | None:
    """`labels` has the name of each number, or nothing. `scales` are the places of loss scales."""
    values = [
        index
        for index, (text, label) in enumerate(zip(numbers, labels, strict=True))
        if not is_whole(text.replace(",", "").lstrip("+-"))
        and (names.meaning(label) or _UNKNOWN).role == _UNKNOWN.role
        and index not in scales
        and not UNIT.match(gaps[index + 1])
        and not (index and gaps[index] in ("-", "/", "."))
        and not (index > 1 and gaps[index] == gaps[index - 1] == ":")  # the seconds of a time
        and not any(
            _NO_LOSS.match(word) or word in names.HELD_OUT for word in names.words_of(label)
        )
    ]
    values = [index for index in values if labels[index].lower() == "total"][:1] or values
    lead = names.words_of(" ".join(gaps[: values[0] + 1])) if values else []
    if not values or (names.HELD_OUT.intersection(lead) and not names.TRAINING.intersection(lead)):
        return None
    name = " + ".join(labels[index] or f"value {n}" for n, index in enumerate(values, 1))
    layout = Layout(ANY, known.counter, labels[values[0]] or "value", values, dict(known.places))
    layout.names["loss"] = name[:200]
    counts = [index for index in range(values[0]) if could_count(gaps, numbers, index)]
    step = layout.places.get("epoch", max(counts, default=None))
    if "step" not in layout.places and step is not None:
        layout.counter = "epoch" if "epoch" in layout.places else "position"
        layout.places["step"] = step
    return layout if "step" in layout.places or _LONE.fullmatch(gaps[0][:200]) else None
