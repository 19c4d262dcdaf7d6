"""Gives each number in a line of text the meaning of the words beside it."""

import re
from collections.abc import Iterator

from halfstep.log_doctor.readers import names
from halfstep.log_doctor.readers.counters import UNIT
from halfstep.log_doctor.readers.layout import Field, Given
from halfstep.log_doctor.readers.names import Meaning
from halfstep.log_doctor.readers.numbers import NUMBER, number

_NAME_BEFORE = re.compile(
    r"((?:[A-Za-z][\w./@-]* ){0,2}[A-Za-z][\w./@-]*?)(?: is| was|['\"],)?"
    r"(?:[\s:=\[\]('\"*\uff1a\u2192]|(?<=[ .])\.|- |->|tensor\(|array\(|np\.float\d\d\()*$"
)
_NAME_AFTER = re.compile(
    r" ?(?:training )?(epoch|batch|batches|iter|steps|(?:avg )?loss|avg(?=,))\b(?![\s:=\[(]*$)"
    r"(?! ?/ ?(?:s|sec|second|min|h|epoch)\b| per )"  # a rate is no count
)
# As in "Average loss at step 200: 2.3" and "Loss (epoch 2): 2.3".
_NAME_BEFORE_COUNTER = re.compile(
    r"(?i)(?:\w+ )?(?:loss|cost)"
    r"(?= (?:\(.*\) )?(?:(?:at|for|after|in|on) \w+|[(\[]?(?:step|epoch|iter[a-z]*|batch))\W*$)"
)
_PREPOSITION = re.compile(r" (?:at|for|after|in|on|over|@)(?: the last)? *$")
_AFTER_COUNT = re.compile(r" *|\]?(?: (?:[a-z]+[ -])?([a-z]+(?<!lo)s))? ?(?:[:=]| is) *")
_THINGS = re.compile(r" (?:[a-z]+ )?([a-z]+s)(?: (?!per)[a-z]|[.,]|$)")  # "skipped 2 samples"
_OR_HELD_OUT = re.compile(r"(?i)(?<=train)/(?:test|val[a-z]*|dev)")
_AT_ONE = re.compile(r"(?i)(?<![\w/])(?:(?:prec|acc)@|top-)$")
_REMARK = re.compile(r" ?\(([A-Za-z]+)\)")
_OF_BATCH = re.compile(r"(?i)(?<=loss) (?:on|of|for) (?:the )?(?:train\w*|this|current) [a-z]+")
_MAY_BE_SCALE = re.compile(r"(?i)(?:scal\w*(?: \w+)?|\bls|\bamp)\W*$")
_FIRST_SCALES = {str(2**power) for power in range(10, 33)}  # which vouch for such a name
_PAIR = re.compile(r"(?<!#/)#(?= ?/ *#(?!/#))")
_DATE = re.compile(r"#/#[ ,]+#:#")
_YOLO_ROW = re.compile(r"#/# +#G +# +# +#")
_SOURCE_FILE = re.compile(r"\.(?:py|c[cu]?|cpp|h|lua|java):$")  # before the number of a line in it
_CONTEXT = re.compile(
    rf"(?i)(?<![\w/.-])({'|'.join(names.HELD_OUT | names.TRAINING)})(?![\w/=-]|\.\w| steps:)"
    rf"|({'|'.join(names.CHINESE_SPLITS)})"  # with no spaces around them
)
MULTIPLIER = re.compile(r"([kKM])(?![A-Za-z])")
_DURATION = re.compile(r"(?:ms|us|s|h|m)(?![A-Za-z])")
LEVELS = {"info", "debug", "warning", "warn", "error", "note"}
_MAX_GAP = 120


def _named(gap: str, follows_number: bool, alone: bool) -> tuple[str, Meaning | None]:
    """The name at the end of the text before a number."""
    text = _OF_BATCH.sub("", _REMARK.sub(r"_\1", gap[-_MAX_GAP:]))
    match = _NAME_BEFORE.search(text.replace("|", " ") if alone else text)
    if not match:
        return "", None
    words = match[1].split(" ")
    is_unit = follows_number and match.start() == 0 and len(gap) <= _MAX_GAP
    if is_unit or (words[1:] and text[: match.start()].endswith("=")):
        del words[0]  # which belongs to the metric before
    words = [word for word in words if word.lower() not in LEVELS]
    if not words:
        return "", None
    if len(words) == 3 and words[1].lower() not in ("loss", "grad"):
        del words[0]
    name, whole, last = " ".join(words), names.meaning(" ".join(words)), names.meaning(words[-1])
    if len(words) == 3 and not whole and not names.SETTINGS & {*names.words_of(words[0])}:
        name = " ".join(words[1:])
        whole = names.meaning(name)
    is_counter = last is not None and last.is_counter
    if not is_counter or (whole and whole.role == "step") or len(words) == 1:
        return name, whole
    # Any word may come before a counter, but not those of "warmup step" or "total steps".
    is_count = words[-1].endswith("s") and words[-2].lower() not in names.TRAINING
    is_setting = names.SETTINGS & {*names.words_of(words[-2])}
    if is_count or is_setting or (whole and whole.role.startswith("skip")):
        return name, whole
    return words[-1], last


def name_before(gap: str) -> str:
    return _named(gap, False, False)[0]


def _named_otherwise(gaps: list[str], index: int, is_count: bool) -> str:
    """The name in "loss at step 5: 2.3", or after the number, as in "200 batches"."""
    if index and gaps[index].lstrip(")]").strip() in (":", "=", "is"):
        match = _NAME_BEFORE_COUNTER.search(gaps[index - 1][-_MAX_GAP:])
        if match:
            return match[0]
    match = _NAME_AFTER.match(gaps[index + 1])
    name = "" if not match else "avg loss" if match[1] == "avg" else match[1]
    return name if is_count != name.endswith("loss") else ""


def _counted_loss(gap: str, after: str, index: int) -> list[Field]:
    """A count may part a loss from its name: "loss[100] = 2.3", "loss after 100 steps: 2.3"."""
    match = _AFTER_COUNT.fullmatch(after)
    if not match or (after.strip() and gap.rstrip().endswith((":", "="))):
        return []
    name, found = _named(_PREPOSITION.sub("", gap), index > 0, False)
    if not found or not found.is_loss:
        return []
    unit = names.meaning(match[1] or "")
    counter = unit if unit and unit.is_counter else Meaning("position", 0)
    return [Field(index, match[1] or "", counter), Field(index + 1, name, found)]


def _in_split(each: Field, held_out: bool) -> Field:
    is_training = names.TRAINING.intersection(names.words_of(each.name))
    if held_out and each.meaning.is_loss and not is_training:
        return Field(each.index, each.name, Meaning("validation loss", 0))
    return each


def named_fields(gaps: list[str], numbers: list[str], shape: str) -> Iterator[Field]:
    held_out = False
    pairs = {
        shape.count("#", 0, match.start())
        for match in _PAIR.finditer(shape)
        if not _DATE.match(shape, match.start())
    }
    for index, text in enumerate(numbers):
        gap, after = gaps[index], gaps[index + 1]
        gap = _OR_HELD_OUT.sub("", gap) if after == "/" else gap  # "train/test loss: 2.3/2.5"
        for word, chinese in _CONTEXT.findall(gap):
            held_out = names.CHINESE_SPLITS.get(chinese, word.lower()) in names.HELD_OUT
        is_count = text.replace(",", "").isdigit()
        precedes_value = index + 1 < len(numbers) and not numbers[index + 1].isdigit()
        if is_count and precedes_value and (pair := _counted_loss(gap, after, index)):
            yield from (_in_split(each, held_out) for each in pair)
            continue
        # As in "loss [51-100]: 2.3".
        is_range = is_count and gap.endswith("[") and after == "-" and index + 2 < len(numbers)
        if is_range and (pair := _counted_loss(gap, gaps[index + 2], index + 1)):
            yield _in_split(pair[1], held_out)
            continue
        name, found = _named(gap, index > 0, len(numbers) == 1)
        may_be_other = not found and index - 1 not in pairs
        if may_be_other and (other := _named_otherwise(gaps, index, is_count)):
            name, found = other, names.meaning(other)
        if (
            not found
            and _MAY_BE_SCALE.search(gap[-_MAX_GAP:])
            and text.removesuffix(".0") in _FIRST_SCALES
        ):
            found = Meaning("loss_scale", names.WEAK)
        if name.lower() in ("total", "tot") and not is_count and not UNIT.match(after):
            sums_losses = "loss" in "".join(gaps[:index]).lower()
            found = Meaning("loss", 99) if sums_losses else None
        is_unnamed = not name or name.lower() in names.TRAINING or gap.rstrip()[-1:] in "[(|"
        if not found and is_count and index in pairs and is_unnamed:
            name, found = "", Meaning("position", 0)
        is_time = after == ":" and not precedes_value
        if text == "1" and _AT_ONE.search(gap) and precedes_value and not held_out:
            yield Field(index + 1, "top-1 accuracy", Meaning("accuracy", 0))
        if found and found.role == "accuracy":
            is_share = not is_count or after.lstrip().startswith("%")
            if is_share and not held_out and index not in pairs and not gap.endswith(("@", "-")):
                yield Field(index, name, found)
            continue
        if _SOURCE_FILE.search(gap):
            continue
        # A percentage and a time of day are never a step.
        if not found or after.startswith("%") or (is_time and found.role != "epoch"):
            continue
        if found.role == "loss_scale" and text == "2" and after in ("^", "**"):
            yield Field(index + 1, name, Meaning("log2_scale", 0))
            continue
        things = _THINGS.match(after) if found.role == "skipped" else None
        if things and not names.meaning(things[1]):
            continue
        is_amount = number(text) % 1 or _DURATION.match(after)
        if found.role in ("step", "batch") and is_amount and not MULTIPLIER.match(after):
            continue
        yield _in_split(Field(index, name, found), held_out)


def yolo_row(shape: str, numbers: list[str]) -> list[Field]:
    """People paste YOLO's rows without their header: an epoch, the memory, and up to three losses
    before the counts."""
    match = _YOLO_ROW.search(shape)
    if not match:
        return []
    first = shape.count("#", 0, match.start())
    losses = (index for index in range(first + 3, first + 6) if not numbers[index].isdigit())
    parts = (Field(index, f"loss {index - first - 2}", Meaning("loss part", 0)) for index in losses)
    return [Field(first, "epoch", Meaning("epoch", 0)), *parts]


def with_given(fields: list[Field], shape: str, given: Given) -> list[Field]:
    """A given name takes its role from all others, on any line that shows it."""
    for role, name in given.items():
        rivals = ("loss", "loss part", "other loss") if role == "loss" else (role,)
        held_out = {each.index for each in fields if each.meaning.role == "validation loss"}
        apart = [each.index for each in fields if each.name.lower() == name.lower()]
        fields = [each for each in fields if each.meaning.role not in rivals]
        pattern = rf"(?<![\w/]){re.escape(NUMBER.sub('#', name))}(?!\w)(?:[^\w#]|tensor|is)*?#"
        found = [shape.count("#", 0, m.end()) - 1 for m in re.finditer(pattern, shape, re.I)]
        found = found or apart  # a counter may stand between a name and its value
        if not names.HELD_OUT.intersection(names.words_of(name)):
            found = [
                index for index in found if index not in held_out or "loss" not in name.lower()
            ]
        if found:
            fields = [each for each in fields if each.index != found[0]]
            fields.append(Field(found[0], name, Meaning(role, -2)))
    return fields


def labels_of(gaps: list[str]) -> list[str]:
    """The name of each number. A running mean, as in "time 0.2 (0.3)", has that of its value."""
    labels: list[str] = []
    for gap in gaps[:-1]:
        is_mean = labels and gap.strip() == "("
        labels.append(labels[-1] if is_mean else _named(gap, bool(labels), False)[0])
    return labels
