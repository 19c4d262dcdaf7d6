"""Works out the layout of a line of text.

A line's shape is its text with each number as `#`. Lines of one shape are analysed once.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from halfstep.log_doctor.readers import names
from halfstep.log_doctor.readers.counters import (
    BAR,
    REDRAWN,
    Rows,
    follow_counter,
    with_counted_skips,
    with_unnamed_counters,
)
from halfstep.log_doctor.readers.fields import (
    LEVELS,
    MULTIPLIER,
    labels_of,
    named_fields,
    with_given,
    yolo_row,
)
from halfstep.log_doctor.readers.guess import guess, validation_as_guess
from halfstep.log_doctor.readers.layout import Given, Layout, lay_out
from halfstep.log_doctor.readers.numbers import is_damaged
from halfstep.log_doctor.trainers import recognise

_BECAME = re.compile(r" ?(?:-+>|to )")  # after a former value, as in "improved from inf to 2.3"
_LOSS_MENTION = re.compile(r"(?i)(?<!_)loss(?![a-z_ ]{0,2}scal|_)\b[^\w#\n]{0,8}#")
# A remark that there is none, or a question about one.
_NO_NAN = re.compile(r"(?i)(?=\D*\Z)(?:.*\b(?:no|without) nans?\b|(?=.*\? *\Z).*\bnans?\b)")
_SETTINGS = re.compile(r"\b(?:True|False|None|true|false|null)\b")
_DATE_WORD = re.compile(names.DATE_WORDS.lower())


@dataclass
class Shape:
    layout: Layout
    indices: list[int] = field(default_factory=list)  # of the numbers that it needs
    label: str = ""  # the words before its loss
    words: str = ""  # all of them, which outlast a change of padding or of a bar's state
    lead: str = ""  # the shape up to its loss, or all of it
    is_bar: bool = False  # its step is a progress bar's count
    bar_is_training: bool = False
    step_unit: float = 1
    is_dump: bool = False  # of a whole configuration, or of a run's totals
    is_other: bool = False  # any loss in it is not the one to judge
    is_validation: bool = False
    mentions_loss: bool = False
    speaks_of_skips: bool = False
    guess: Layout | None = None  # where no name means a loss
    other_losses: list[int] = field(default_factory=list)  # that are named, and not judged
    usual_nans: int = 1 << 30  # the fewest that a line of this shape has had


def words_in(gaps: list[str]) -> str:
    """Less units, and those that change from line to line."""
    words = re.findall(r"(?<![#\w/?])[A-Za-z]\w*", "#".join(gaps))
    lasting = (word for word in words if not _DATE_WORD.fullmatch(word.lower()))
    return " ".join(word for word in lasting if word.lower() not in LEVELS)


def _describe_step(found: Shape, step: int, gaps: list[str], shape: str) -> None:
    if re.fullmatch(r" ?/ *| +of +", gaps[step + 1]) and step + 2 < len(gaps):
        found.layout.places["total"] = step + 1
    if unit := MULTIPLIER.match(gaps[step + 1]):
        found.step_unit = 1e6 if unit[1] == "M" else 1e3
        found.layout.places.pop("epoch", None)  # a rounded step repeats, with no new lap
    if (bar := BAR.search(shape) or REDRAWN.search(shape)) and found.layout.counter == "position":
        title = {*names.words_of(shape[: bar.start()])}
        is_training = not title or bool(title & {*names.TRAINING, "epoch", "steps", "step"})
        found.is_bar, found.bar_is_training = True, is_training and not title & names.HELD_OUT


def analyse(
    line: str,
    gaps: list[str],
    numbers: list[str],
    given: Given,
    guessing: bool,
    rows_like: Callable[[list[str], list[str]], Rows],
) -> Shape:
    """`gaps` are the texts before, between and after the line's numbers."""
    shown = gaps
    gaps = [gap.replace("#", " ") for gap in shown]
    shape = "#".join(gaps)
    trainer = recognise(line)
    mentions_loss = bool(_LOSS_MENTION.search(shape))
    is_final_summary = "train_runtime" in shape and not re.search("[\"']loss[\"']", shape)
    is_verdict = shape.startswith("Verdict: ")  # halfstep's own, in a traceback
    is_other = is_final_summary or is_verdict or _NO_NAN.match(line)
    if is_other or (len(_SETTINGS.findall(shape)) >= 4 and not given):
        return Shape(Layout(trainer), is_dump=True, is_other=True, mentions_loss=mentions_loss)
    fields = yolo_row(shape, numbers) or list(named_fields(gaps, numbers, shape))
    fields = with_unnamed_counters(with_counted_skips(fields, numbers, shape), gaps, shape)
    mentions_loss |= any(each.meaning.is_loss for each in fields)
    fields = with_given(fields, shape, given)
    # A value that runs on into other bytes, as in "2?30", is not known.
    damaged = {each.meaning.role for each in fields if is_damaged(gaps, each.index)}
    if damaged & {"loss", "loss part", "step", "batch", "position", "epoch"}:
        return Shape(Layout(trainer), mentions_loss=mentions_loss)
    layout = lay_out([each for each in fields if each.meaning.role not in damaged], trainer)
    # A breakdown such as "loss/code" is NaN for a kind of data that the batch lacks.
    named = (each for each in fields if not each.name.startswith("loss/"))
    others = [each.index for each in named if each.meaning.is_loss]
    others = [n for n in others if n not in layout.losses and not _BECAME.match(gaps[n + 1])]
    if layout.has_validation and not layout.losses:
        stand_in = validation_as_guess(layout, fields) if guessing and not given else None
        return Shape(Layout(trainer), is_validation=True, guess=stand_in, other_losses=others)
    if layout.losses and not (trainer.name or "step" in given or BAR.search(shape)):
        rows = rows_like(shown[: layout.losses[0] + 1], numbers)
        follow_counter(layout, gaps, labels_of(gaps), rows)

    if layout.names.get("epoch", "").endswith("s") and len(numbers) == 1:  # a setting
        del layout.places["epoch"]
    found = Shape(layout, mentions_loss=mentions_loss, is_other="loss" in given)
    found.other_losses = others
    if (step := layout.places.get("step")) is not None:
        _describe_step(found, step, gaps, shape)
    if layout.losses:
        found.label = words_in(gaps[: layout.losses[0] + 1])
    elif guessing and not (given.get("loss") or trainer.name):
        scales = {each.index for each in fields if each.meaning.role == "loss_scale"}
        found.guess = guess(layout, gaps, numbers, labels_of(gaps), scales)
    found.indices = layout.indices()
    return found
