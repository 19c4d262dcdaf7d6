"""Tells a run that has stopped learning from one that has converged.

A level loss fits both, and so does a short excerpt of any run. So a loss that does not fall is
doubted only if something else in the log says that its level is that of an untrained model.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.record import Record

_ADVICE = (
    "Check that the model can fit one small batch. If it cannot, check the labels, that the loss "
    "suits the output layer, and that the optimizer holds the model's parameters. If it can, try a "
    "tenth of the learning rate, from the start or from a checkpoint with a lower loss."
)
_STILL_ADVICE = (
    "If the learning rate is 0, check its setting, and that the schedule lasts as long as the run. "
    "If the norm is, check that the loss depends on parameters that are not frozen or detached."
)
_FEWEST = 3  # records that show a value to be steady
_UNIGRAM = 6.5  # nats: about what word frequencies alone give, and a guess among 665 classes
_UNIFORM = 12.5  # nats: a guess among the largest vocabularies
_LARGE = 5000  # which only a sum, or an error in raw units, may be
_ACCURATE = 0.15  # enough to vouch for a loss whose level looks bad
_USUAL_CLASSES = (2, 3, 10, 100, 1000)


class _Stretch:
    """Records in a row, and how their loss moves from the first third to the last."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        losses = self.shown("loss")
        self.level = median(losses)
        size, third = abs(self.level) or 1.0, max(1, len(losses) // 3)
        # Second differences hold no trend. For normal noise, their median size is 1.65 deviations.
        triples = zip(losses, losses[1:], losses[2:], strict=False)
        bends = [abs(a - 2 * b + c) for a, b, c in triples]
        # These are shares of the level.
        middle = median if third >= 5 else fmean  # a spike would pass for a level to fall from
        self.fall = (middle(losses[:third]) - middle(losses[-third:])) / size
        self.noise = median(bends) / 1.65 / size if bends else 0.0
        self.error = 2 * self.noise * math.sqrt(2 / third)
        self.spread = fmean(abs(x - self.level) for x in losses) / size if bends else math.inf

    def shown(self, name: str) -> list[float]:
        """The values of a metric, if most records have it."""
        values = [getattr(record, name) for record in self.records]
        values = [value for value in values if value is not None and math.isfinite(value)]
        return values if 2 * len(values) > len(self.records) else []

    def falls(self, share: float) -> bool:
        # A few values of a steep fall bend so much that they pass for noise.
        return self.fall > max(share, min(self.error, 0.2))

    @property
    def steps(self) -> float:
        return (self.records[-1].step or 0) - (self.records[0].step or 0)

    @property
    def is_warming_up(self) -> bool:
        rates = self.shown("lr")
        return bool(rates) and rates[-1] > rates[0]

    @property
    def epochs(self) -> float:
        epochs = self.shown("epoch")
        return epochs[-1] - epochs[0] if epochs else 0


def _guess(
    loss: float, below: float, above: float, among: Sequence[int] = _USUAL_CLASSES
) -> str | None:
    """The more records show a loss, the further it may lie from that of a guess."""
    classes = next((n for n in among if -below < loss - math.log(n) < above), None)
    return f"That is the loss of a guess among {classes} classes." if classes else None


def _no_updates(records: Sequence[Record]) -> str | None:
    end = _Stretch(records[-min(12, max(_FEWEST, len(records) // 2)) :])
    # A scaler that is coming down holds the schedule at 0, and its skips are judged as such.
    is_scaled = any(each.loss_scale not in (None, 1) or each.skipped for each in end.records)
    if len(records) < _FEWEST or is_scaled or end.falls(0.02):
        return None
    for name, words in (("lr", "learning rate"), ("grad_norm", "gradient norm")):
        if all(getattr(each, name) == 0 and name in each.exact_zeros for each in end.records):
            return f"The {words} is 0 in the last {len(end.records)} records."
    # DeepSpeed goes on showing a norm while it skips. A clipped norm repeats too, but is round.
    norms = end.shown("grad_norm")
    is_stale = len(norms) >= 2 * _FEWEST and len({*norms}) == 1
    if is_stale and abs(norms[0] - round(norms[0], 2)) > 1e-4:
        return f"The gradient norm has not changed in {len(norms)} records, as if all were skipped."
    return None


def _never_fell(whole: _Stretch, end: _Stretch, first: Record, has_steps: bool) -> str | None:
    last = whole.records[-1]
    by_epochs = (
        first.epoch is not None and first.epoch <= 1 and (last.epoch or 0) - first.epoch >= 3
    )
    by_steps = has_steps and whole.steps >= max(1000, 10 * (first.step or 0))
    if not (by_epochs or by_steps) or len(whole.records) < _FEWEST or abs(whole.level) < 1e-3:
        return None
    # A diffusion model's loss is level too, but it is rough, as each batch draws its own noise.
    is_smooth = whole.noise < (0.1 if whole.level > 0.6 else 0.02)
    if is_smooth and whole.fall + whole.error < 0.01:
        return "The last third of its records is not 1% below the first third."
    # A model that a high rate keeps shaking guesses a little worse than one that is still.
    return _guess(end.level, 0.01, 0.05) if whole.noise < 0.1 and not whole.falls(0.05) else None


def _has_had_time(end: _Stretch, has_steps: bool) -> bool:
    """Every run begins as a guess. Early on, or with no count of steps, the warmup must be over."""
    last, rates = end.records[-1], end.shown("lr")
    step = last.step or 0
    if (last.epoch or 0) >= 2 or (has_steps and step >= 1000):
        return True
    if len(rates) < _FEWEST:
        return False
    return rates[-1] < rates[0] and step >= 100 if has_steps else rates[-1] <= rates[0]


def _accuracies(records: Sequence[Record], end: _Stretch) -> list[float]:
    """As shares, where the log shows percentages."""
    unit = 100 if any((each.accuracy or 0) > 1 for each in records) else 1
    return [value / unit for value in end.shown("accuracy")]


def _is_accurate(accuracies: list[float]) -> bool:
    return bool(accuracies) and fmean(accuracies) >= _ACCURATE


def _accuracy_at_chance(end: _Stretch, accuracies: list[float]) -> str | None:
    accuracy = fmean(accuracies)
    # A cross-entropy comes down to -log(accuracy) only if the likely classes are equally likely.
    is_uniform = 0 < accuracy < 0.56 and 0.85 < end.level / -math.log(accuracy) < 1.15
    # A regression has no accuracy, though it may log one.
    is_nil = accuracy < 0.01 and abs(end.level) > 0.5
    is_worse = 0 < accuracy < _ACCURATE and end.epochs >= 2 and end.level > -math.log(accuracy)
    if ((is_uniform or is_worse) and not end.falls(0.03)) or (is_nil and not end.falls(0.1)):
        return f"The accuracy, {accuracy:.1%}, is no better than a guess."
    is_fixed = len(set(accuracies)) == 1 and accuracy < 0.95 and end.epochs >= 2
    # Labels out of range let a cross-entropy fall below 0 for ever.
    if is_fixed and ((not end.falls(0.01) and end.spread < 0.02) or end.level < -1):
        return f"The accuracy is {accuracy:.2%} in every epoch, as if the answers never changed."
    return None


def _untrained_level(whole: _Stretch, end: _Stretch) -> str | None:
    if nats := end.shown("cross_entropy"):
        if median(nats) >= _UNIGRAM and not end.falls(0.02):
            return "As a cross-entropy, that is no better than a model that ignores its input."
    elif _UNIGRAM <= end.level <= _UNIFORM and whole.spread < 0.01 and whole.fall < 0.005:
        return "If it is a cross-entropy, one so high and so even is that of a guess."
    return _is_about_a_guess(end)


def _shows_start(records: Sequence[Record], has_steps: bool) -> bool:
    """Whether the first record is within one logging interval of the run's start."""
    if not has_steps or len(records) < 2:
        return records[0].epoch is not None and records[0].epoch <= 1
    first, second = (each.step or 0 for each in records[:2])
    return first <= max(10, second - first)


def _already_blown_up(records: Sequence[Record], whole: _Stretch, end: _Stretch) -> str | None:
    """A blow-up may have come before the excerpt. Then only the level shows it."""
    nats = end.shown("cross_entropy")
    if nats and median(nats) > 20 * _UNIFORM and not whole.falls(0.2):
        return "As a cross-entropy, that is far worse than a guess."
    first, lowest = records[0].loss or 0, min(end.shown("loss"))
    was_huge = lowest > 0.2 * _LARGE and max(each.loss or 0 for each in records) > 1e4 * lowest
    has_begun = len(records) >= _FEWEST and (records[-1].step or 0) >= 100
    stays_large = has_begun and end.level > max(_LARGE, 0.5 * first) and not whole.falls(0.2)
    if (was_huge or stays_large) and not _is_accurate(_accuracies(records, end)):
        return "A loss so large is seldom healthy, unless it is a sum."
    return None


def _blew_up_at_start(records: Sequence[Record], whole: _Stretch, end: _Stretch) -> str | None:
    """A fall from a blow-up is no sign of learning."""
    first, lowest = records[0].loss or 0, min(end.shown("loss"))
    highest = max(each.loss or 0 for each in records)
    if highest > 10 * first > 5 and median(end.shown("loss")[-12:]) > 0.9 * first:
        return "It blew up, and has only come back to where it began."
    if len(records) >= 8 and first > 10 * end.level > 5 and not whole.falls(0.05):
        return "Its first record may hold a blow-up, and it has not fallen since."
    if first > 1e5 * lowest > 5e4 and not _is_accurate(_accuracies(records, end)):
        return "Its first record is so much higher that it may hold a blow-up."
    shares = _accuracies(records, _Stretch(records)) if first > 10 * lowest > 5 else []
    if len(shares) > _FEWEST and fmean(shares[-_FEWEST:]) < min(1.1 * shares[0], 0.56):
        return "It has only come down from a blow-up, as the accuracy has not risen."
    return None


def _is_exactly_a_guess(records: Sequence[Record]) -> str | None:
    """A model whose outputs are all equal has that loss in every batch. A contrastive loss has a
    class for each sample of the batch."""
    among = (*range(4, 10), *_USUAL_CLASSES, *(2**power for power in range(4, 16)))
    guesses = {_guess(each.loss or 0, 2e-3, 2e-3, among) for each in records[-6:]}
    return guesses.pop() if len(records) >= 6 and len(guesses) == 1 else None


def _is_about_a_guess(stretch: _Stretch) -> str | None:
    is_steady = stretch.spread * stretch.level < 0.015 and not stretch.falls(0.005)
    return _guess(stretch.level, 0.015, 0.015) if is_steady else None


def doubt_of_updates(series: Sequence[Record]) -> Diagnosis | None:
    """A skipped step has a loss too, so a loss shows no update if a skip is told beside each."""
    skips = sum(each.skipped or 0 for each in series)
    if not skips or any(each.loss_scale for each in series):  # a scale tells start-up from trouble
        return None
    losses = [(n, each) for n, each in enumerate(series) if each.loss is not None]
    shows_update = any(each.skipped == 0 or each.grad_norm is not None for _, each in losses)
    if shows_update or not 2 <= len(losses) <= skips:
        return None
    for (start, earlier), (end, later) in pairwise(losses):
        is_next = earlier.step is not None and later.step == earlier.step + 1
        if not is_next or not any(each.skipped for each in series[start + 1 : end + 1]):
            return None
    evidence = f"A skip is reported beside each of its {len(losses)} steps, so no update is seen."
    return Diagnosis("unclear", losses[0][1].step, evidence, "Judge a longer stretch of the run.")


def doubt_of_flags(series: Sequence[Record], start: int | None) -> Diagnosis | None:
    """A "skipped=1" on each line from `start` on is a running total if the loss goes on falling."""
    if start is None:
        return None
    records = [each for each in series if each.loss and (each.step or 0) >= start]
    if len(records) < _FEWEST or _Stretch(records).falls(0.02):
        return None
    evidence = "Its count of skips stays at 1, which may mean one in all, or one at every step."
    advice = "Log the loss scale or the gradient norm too, or name a total skipped_steps."
    return Diagnosis("unclear", start, evidence, advice)


def doubt_of_learning(series: Sequence[Record], has_steps: bool) -> Diagnosis | None:
    """`has_steps` says that the records' steps are the run's own, and not epochs or lines."""
    records = [each for each in series if each.loss is not None and abs(each.loss) < 1e100]
    if not records:
        return None
    # The first loss falls even in a model that only learns the labels' frequencies.
    whole = _Stretch(records[1:] if len(records) > _FEWEST else records)
    end = _Stretch(records[-max(_FEWEST + 1, len(records) // 2) :])
    still = _no_updates(records)
    reason = still or _never_fell(whole, end, records[0], has_steps)
    reason = reason or _is_exactly_a_guess(records)
    reason = reason or _already_blown_up(records, whole, end)
    if not reason and _shows_start(records, has_steps):
        reason = _blew_up_at_start(records, whole, end)
    if not reason and _has_had_time(end, has_steps):
        accuracies = _accuracies(records, end)
        reason = _accuracy_at_chance(end, accuracies) if accuracies else None
        if not _is_accurate(accuracies):
            reason = reason or _untrained_level(whole, end)
    elif not reason and has_steps and whole.steps >= 300 and not whole.is_warming_up:
        reason = _is_about_a_guess(whole)
    if not reason:
        return None
    evidence = f"The loss is {end.level:.4g}, and the model is not seen to learn. {reason}"
    return Diagnosis("unclear", None, evidence, _STILL_ADVICE if still else _ADVICE)
