"""Rises of the loss that something else in the log explains.

Each excuse picks the records that are fit to compare with the last ones, and the C rules judge
those again.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import compress, groupby, pairwise
from statistics import median

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.record import Record

Cited = tuple[Diagnosis, tuple[int, ...]]  # with the tags of the records that show it

_SMALL_LOSS = 0.5  # below that of any guess
_GAN_LOSS = 10.0  # the sum of two cross-entropies that are in balance stays below it
_ADVICE = "Check a validation metric or some samples, and judge the log again later in the run."


def _held(series: list[Record], name: str) -> list[float]:
    """A setting's value at each record, which is NaN until it is first shown."""
    values = [math.nan]
    for record in series:
        values.append(values[-1] if (value := getattr(record, name)) is None else value)
    return values[1:]


def _at_last_rate(series: list[Record]) -> list[Record]:
    """If the learning rate has come back up from a trough, the records at about its last value or
    above. A loss follows such a rate."""
    rates = _held(series, "lr")
    is_high = [lr >= 0.5 * rates[-1] for lr in rates]
    phases = [(high, len(list(group))) for high, group in groupby(is_high)]
    has_returned = any(high and length >= 3 for high, length in phases[:-2])
    return list(compress(series, is_high)) if has_returned else []


def _in_balance(series: list[Record]) -> list[Record]:
    """The later half of a GAN's run, if its losses stay small. They have no reason to fall, and
    may rise as its networks find their balance."""
    sizes = [abs(each.loss) for each in series if each.loss is not None]
    if len(sizes) < 20 or not all(size < _GAN_LOSS for size in sizes):
        return []
    return series[len(series) // 2 :] if median(sizes[-5:]) < 3 * max(sizes[0], 1) else []


def _at_last_weight(series: list[Record]) -> list[Record]:
    """If the weight of a term has risen, the most that each earlier loss could have been at the
    last weight: that is, if the term were all of it."""
    weights = _held(series, "term_weight")
    if not any(weight < 0.8 * weights[-1] for weight in weights):
        return []
    factors = (weights[-1] / weight if weight > 0 else math.nan for weight in weights)
    return [
        replace(each, loss=_times(each.loss, factor), grad_norm=_times(each.grad_norm, factor))
        for each, factor in zip(series, factors, strict=True)
        if 0.9 < factor < math.inf
    ]


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _at_warm_restart(series: list[Record]) -> list[Record]:
    """If a rate that was annealed has leapt back up, and the loss has stayed small, the last record
    alone: the log shows no earlier one at that rate."""
    rates = [each.lr for each in series if each.lr is not None]
    leaps = [n for n, (low, high) in enumerate(pairwise(rates)) if high > 10 * low]
    was_annealed = bool(leaps) and max(rates[: leaps[-1] + 1]) > 2 * rates[leaps[-1]]
    is_small = all(0 <= (each.loss or 0) < _SMALL_LOSS for each in series)
    return series[-1:] if was_annealed and is_small else []


def judged_with_excuses(
    series: list[Record], judge: Callable[[list[Record]], Cited], is_gan: bool
) -> Cited:
    """`judge` gives the run's verdict, with any rise taken from the records that it is handed."""
    diagnosis, tags = judge(series)
    if diagnosis.verdict not in ("diverged", "unclear") or not series:
        return diagnosis, tags
    balanced = _in_balance(series) if is_gan else []
    for alike in (_at_last_rate(series), balanced):
        if alike and (again := judge(alike))[0].verdict == "healthy":
            return again
    # These show only what may have happened, which is no evidence of health.
    for alike, reason in (
        (_at_last_weight(series), "The weight of one of its terms rose too, and may be why."),
        (_at_warm_restart(series), "The learning rate has just restarted, and may be why."),
        (balanced[-1:], "A GAN may still be finding its balance."),
    ):
        if alike and judge(alike)[0].verdict == "healthy":
            evidence = f"{diagnosis.evidence} {reason}"
            return Diagnosis("unclear", diagnosis.first_bad_step, evidence, _ADVICE), tags
    return diagnosis, tags
