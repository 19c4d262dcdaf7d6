"""Which of a line's values is the step, the loss and so on. Lines of one shape share a layout."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from halfstep.log_doctor.entry import Counter, Entry
from halfstep.log_doctor.readers.names import (
    DISCRIMINATOR,
    GAN_TERM,
    TRAINING,
    WEAK,
    Meaning,
    series_name,
    words_of,
)
from halfstep.log_doctor.trainers import HALFSTEP, Trainer

Given = Mapping[str, str]  # the user's names for roles, such as "loss"
Values = Mapping[int, float | None]  # a line's numbers, by their places
MEASURES = ("loss", "grad_norm", "loss_scale")
_MAX_STEP = 10**15
_MAX_PERPLEXITY = 1e9  # far beyond any vocabulary, so a logarithm would only hide the blow-up
# These only say whether the loss's level is a good one.
WITNESSES = ("accuracy", "error_rate", "cross_entropy", "term_weight")
_REALS = ("grad_norm", "loss_scale", "sample_size", "lr", "epoch", "discriminator_loss", *WITNESSES)
_PERPLEXITY = ("ppl", "perplexity")
_CROSS_ENTROPY = {"lm", "mlm", "ce", "xent", "softmax", "crossentropy", "cross"}
_COUNTS = ("step", "total", "batch", "skipped", "skipped_so_far", "skip_count", "skipped_among")


@dataclass(frozen=True)
class Field:
    index: int
    name: str
    meaning: Meaning


@dataclass
class Layout:
    trainer: Trainer
    counter: Counter = "nearby"
    series: str = ""
    losses: list[int] = field(default_factory=list)  # to be added up
    places: dict[str, int] = field(default_factory=dict)  # of the other roles
    names: dict[str, str] = field(default_factory=dict)
    has_validation: bool = False
    weak_scale: bool = False
    is_perplexity: bool = False  # whose logarithm is the loss
    shows_perplexity: bool = False  # in the place of the cross-entropy
    run: str = ""
    engine: str = ""

    @functools.cached_property
    def measures(self) -> bool:
        return bool(self.losses or self.places.keys() & {*MEASURES, "skipped", "skipped_so_far"})

    @functools.cached_property
    def _may_count_skips(self) -> bool:
        return not {"found", "is", "was"}.intersection(words_of(self.names.get("skipped", "")))

    def entry(self, line: int, text: str, values: Values) -> Entry:
        entry = Entry(line, text, self.trainer, self.run, self.engine, self.series)
        entry.counter, entry.is_summary = self.counter, self.has_validation
        for index in self.losses:
            if (part := values[index]) is not None:
                entry.loss = part if entry.loss is None else entry.loss + part
        if len(self.losses) > 1:
            entry.zero_parts = sum(values[index] == 0 for index in self.losses) / len(self.losses)
        if self.is_perplexity and entry.loss is not None and 0 < entry.loss < _MAX_PERPLEXITY:
            entry.loss = math.log(entry.loss)
        for role, index in self.places.items():
            value = values[index]
            if value is None:
                continue
            if role == "log2_scale":
                entry.loss_scale = from_log2(value)
            elif role == "error_rate":  # a share or a percentage, so only the worst is plain
                entry.accuracy = 0.0 if value == 1 or value >= 99 else entry.accuracy
            elif role in _REALS:
                setattr(entry, role, value)
            elif 0 <= value <= _MAX_STEP and not value % 1:
                setattr(entry, role, int(value))
        entry.skipped_is_number = entry.skipped is not None and self._may_count_skips
        if self.shows_perplexity and entry.cross_entropy is not None:
            entry.cross_entropy = math.log(max(entry.cross_entropy, 1.0))
        if entry.accuracy is not None and not 0 <= entry.accuracy <= 100:
            entry.accuracy = None
        # A "scale" that is no power of two is something else, and one of 0 means "dynamic".
        if (scale := entry.loss_scale) is not None:
            is_scale = scale > 0 or self.trainer.rounds_scale
            if not is_scale or (self.weak_scale and not is_power_of_two(scale)):
                entry.loss_scale, entry.odd_scale = None, scale
        if entry.epoch is not None and not 0 <= entry.epoch <= _MAX_STEP:
            entry.epoch = None
        return entry

    @functools.cached_property
    def judged(self) -> set[int]:
        """The places of the values that the verdict's own rules see."""
        return {*self.losses, *(n for role, n in self.places.items() if role not in WITNESSES)}

    def indices(self) -> list[int]:
        return sorted({*self.losses, *self.places.values()})


def from_log2(power: float) -> float:
    return math.pow(2, min(max(power, -1000.0), 1000.0))


def is_power_of_two(scale: float) -> bool:
    """One with many digits is often printed with fewer."""
    power = math.log2(scale)
    tolerance = 0 if -4.5 < power < 8.5 else 0.007
    return math.isfinite(power) and abs(power - round(power)) <= tolerance


def _other_losses(fields: Sequence[Field], best: Mapping[str, Field]) -> list[Field]:
    """Where nothing is called a loss. A name such as "L" counts only beside a counter,
    or after the word "training"."""
    other = best["other loss"]
    counters = (best.get(role) for role in ("step", "batch", "position", "epoch"))
    has_counter = any(each and each.meaning.rank < WEAK for each in counters)
    is_training = TRAINING.intersection(words_of(other.name))
    if other.meaning.rank >= WEAK and not (has_counter or is_training):
        return []
    if other.meaning.rank == GAN_TERM:
        return [each for each in fields if each.meaning == other.meaning]
    return [other]


def _is_perplexity(each: Field) -> bool:
    return each.meaning.role == "other loss" and series_name(each.name) in _PERPLEXITY


def lay_out(fields: Sequence[Field], trainer: Trainer) -> Layout:
    """Gives each role to the field with the best name for it."""
    best: dict[str, Field] = {}
    for each in sorted(fields, key=lambda each: each.meaning.rank):
        best.setdefault(each.meaning.role, each)
    layout = Layout(trainer, has_validation="validation loss" in best)

    parts = list({f.name: f for f in reversed(fields) if f.meaning.role == "loss part"}.values())
    losses = [best["loss"]] if "loss" in best else parts[::-1]
    if not losses and "other loss" in best:
        losses = _other_losses(fields, best)
    if losses:
        layout.losses = [each.index for each in losses]
        layout.names["loss"] = " + ".join(each.name for each in losses)
        layout.series = series_name(losses[0].name)
        layout.is_perplexity = layout.series in _PERPLEXITY
        perplexity = next((f for f in fields if _is_perplexity(f)), None)
        is_named = len(losses) == 1 and _CROSS_ENTROPY.intersection(words_of(losses[0].name))
        if perplexity or is_named or trainer.name == "huggingface":
            best["cross_entropy"] = perplexity or losses[0]
            layout.shows_perplexity = perplexity is not None
        if term := next((f for f in fields if DISCRIMINATOR.fullmatch(f.name)), None):
            best["discriminator_loss"] = term
    else:
        best = {role: each for role, each in best.items() if each.meaning.rank < WEAK}
        best.pop("accuracy", None)
        best.pop("term_weight", None)
    if trainer is HALFSTEP or trainer.omits_nan_loss:  # one kind of line, with or without a loss
        layout.series = "" if trainer is HALFSTEP else "loss"

    if trainer.counts_skips_so_far and "skipped" in best:
        best["skipped_so_far"] = best.pop("skipped")
    counters: list[Counter] = ["step", "batch", "position"]
    counters = [role for role in counters if role in best]
    counters.sort(key=lambda role: best[role].meaning.rank >= WEAK)
    if counters:
        layout.counter = counters[0]
        best["step"] = best[layout.counter]
        within_epoch = best.pop("batch", None) or best.get("position")
        if within_epoch and layout.counter == "step":
            best["batch"] = within_epoch
    layout.weak_scale = "loss_scale" in best and best["loss_scale"].meaning.rank >= WEAK
    for role in (*_REALS, *_COUNTS, "log2_scale"):
        if role in best:
            layout.places[role], layout.names[role] = best[role].index, best[role].name
    return layout
