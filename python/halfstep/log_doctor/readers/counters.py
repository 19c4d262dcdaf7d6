"""Finds a line's step where no name gives it: by its brackets, or by how it moves."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from halfstep.log_doctor.readers import names
from halfstep.log_doctor.readers.layout import Field, Layout
from halfstep.log_doctor.readers.names import WEAK, Meaning

Rows = Sequence[Sequence[str]]  # the numbers of a line, and of the next ones that begin as it does

# The group that matches is the count.
BAR = re.compile(
    r"#%\|\| *(#)/#|(#)it \[#:|^\s*(#)/# (?:\[[=>. ]|[-\u2501\u2500])|[\u2501\u257a] (#)/#"
    r"|\[[=>.]+ (#)/#|\| *(#)/\? \[#:"
)
# The signs of any bar, in a line or in its shape. A redrawn state is no new record.
REDRAWN = re.compile(r"%\||% [\u2501\u2500\u2578]|:(?:#|\d\d)<")
UNIT = re.compile(r"[%A-Za-z/]|:$|[.-]$| ?(?:s|ms|sec|seconds|min|it|[KMG]i?B)\b")
_BRACKETED_PAIR = re.compile(r"\s*\[#, *#\]")
_DARKNET_STEP = re.compile(r"#(?:, #)?: #, # avg")
_COUNT = re.compile(r"\d[\d,]{0,18}(?:\.\d+)?(?:e\+\d\d)?")
_STEPS, _OF = r"(?: (?:optimi[sz]er )?(?:steps|updates|batches|iterations))", r"(?:/#| of #)"
_COUNTED_SKIPS = re.compile(
    rf"(?i)#(?:{_OF}{_STEPS}?|{_STEPS})(?: were)? skipped(?: so far)?(?!\W{{1,2}}#)"
    rf"|\bskip(?:ped|s){_STEPS}?(?: so far\W{{1,2}}#|\W{{1,2}}#{_OF}(?:{_STEPS}|(?! [a-z]+s\b)))"
)
_SAVED = re.compile(r"\d\.\d{18}e\+0\d")
_DATE_MARK = re.compile(r"[-:/,.]")
_NO_STEP = re.compile(r"time|sec|elapsed|eta|mem|rank|gpu|worker|device|layer|size|len")
_MAX_COUNT = 10**9  # beyond it, a number that grows is a clock


def with_unnamed_counters(fields: list[Field], gaps: list[str], shape: str) -> list[Field]:
    """`[3/300][370/1251]`, `[3][370/1251]` and `[3, 370]` are each an epoch and a position."""
    position, epoch = Meaning("position", -1), Meaning("epoch", WEAK - 1)
    if bar := BAR.search(shape):
        count = shape.count("#", 0, bar.start(bar.lastindex or 0))
        return [*(f for f in fields if f.index != count), Field(count, "", position)]
    if step := _DARKNET_STEP.search(shape):
        return [*fields, Field(shape.count("#", 0, step.start()), "", Meaning("step", 0))]
    if _BRACKETED_PAIR.match(shape):
        return [*fields, Field(0, "", epoch), Field(1, "", position)]
    unnamed = [each.index for each in fields if each.meaning.role == "position"]
    if not unnamed or any(each.meaning.role == "epoch" for each in fields):
        return fields
    if len(unnamed) > 1 and unnamed[1] == unnamed[0] + 2:
        return [*fields, Field(unnamed[0], "", epoch), Field(unnamed[1], "", position)]
    if unnamed[0] > 0 and re.fullmatch(r"\]? ?\[ *", gaps[unnamed[0]]):
        before = gaps[unnamed[0] - 1]
        if before.endswith("[") or before.lower().rstrip(": ").endswith("train"):
            return [*fields, Field(unnamed[0] - 1, "", epoch)]
    return fields


def with_counted_skips(fields: list[Field], numbers: Sequence[str], shape: str) -> list[Field]:
    """Beside a loss: "3 of 50 updates skipped", "3 steps skipped", "skipped so far: 3"."""
    match = _COUNTED_SKIPS.search(shape)
    if not match or not any(each.meaning.is_loss for each in fields):
        return fields
    first, end = (shape.count("#", 0, place) for place in match.span())
    is_step = any(f.index == first and f.name and f.name in shape[: match.start()] for f in fields)
    if not all(map(str.isdigit, numbers[first:end])) or (is_step and match[0][0] == "#"):
        return fields
    fields = [each for each in fields if not first <= each.index < end]
    role = "skipped_so_far" if "far" in match[0] else "skip_count"
    if end - first == 2:  # which counts the steps of an epoch, where nothing else does
        fields.append(Field(first + 1, "", Meaning("skipped_among", 0)))
        if not any(each.meaning.role in ("step", "batch", "position") for each in fields):
            fields.append(Field(first + 1, "", Meaning("batch", 0)))
    return [*fields, Field(first, "skipped", Meaning(role, 0))]


def is_whole(number: str) -> bool:
    """numpy.savetxt gives a count 18 decimals too."""
    return number.isdigit() or (bool(_SAVED.fullmatch(number)) and not float(number) % 1)


def could_count(gaps: list[str], numbers: Sequence[str], index: int) -> bool:
    """Whether it is a whole number that is no part of a date, a time or an amount."""
    follows_digits = index > 0 and _DATE_MARK.fullmatch(gaps[index])
    is_count = is_whole(numbers[index]) and float(numbers[index]) < _MAX_COUNT
    return is_count and not follows_digits and not UNIT.match(gaps[index + 1])


def _counts(rows: Rows, index: int | None) -> list[float | None]:
    """None where a row has no such number, or one that is no count."""
    shown = (row[index] if index is not None and index < len(row) else "" for row in rows)
    return [float(text.replace(",", "")) if _COUNT.fullmatch(text) else None for text in shown]


def _moves(rows: Rows, index: int | None) -> list[float]:
    """From each row to the next."""
    return [0 if a is None or b is None else b - a for a, b in pairwise(_counts(rows, index))]


def _advances(moves: list[float], laps: list[float]) -> int:
    """How often it goes up, if it counts: by one stride, and back only with a new epoch."""
    strides = Counter(move for move in moves if move > 0)
    rises = sum(strides.values())
    falls = sum(move < 0 and lap <= 0 for move, lap in zip(moves, laps, strict=True))
    is_regular = 2 * max(strides.values(), default=0) >= rises > 4 * falls
    return rises if is_regular else 0


def follow_counter(layout: Layout, gaps: list[str], labels: list[str], rows: Rows) -> None:
    """Makes the step that count before the loss which moves most often, whatever its name."""
    places, numbers = layout.places, rows[0]
    step, loss = places.get("step"), layout.losses[0]
    laps = _moves(rows, places.get("epoch"))
    moves = _moves(rows, step)
    # A count of right answers looks like a position, and an epoch's length like a step.
    is_after = layout.counter == "position" and (step or 0) > loss
    is_plural = layout.names.get("step", "").endswith("s")
    is_length = is_plural and not any(moves) and min(laps, default=0) > 0
    if is_length or (is_after and len(rows) > 2 and not _advances(moves, laps)):
        del places["step"]
        layout.counter, step, moves = "nearby", None, [0] * len(laps)
    best, most = None, 1.5 * sum(move > 0 or lap > 0 for move, lap in zip(moves, laps, strict=True))
    for index in range(loss):
        # In "batch 4/2300", the first may be the epoch.
        is_second = index - 1 == step and gaps[index] == "/"
        is_first = gaps[index + 1] == "/" and "/" not in (gaps[index], gaps[index + 2])
        is_named_otherwise = any(map(_NO_STEP.match, names.words_of(labels[index])))
        if not (is_first or is_second or could_count(gaps, numbers, index)) or is_named_otherwise:
            continue
        own = _moves(rows, index)
        counts = [count for count in _counts(rows, index) if count is not None]
        may_be_rank = max(counts, default=0) < 16 and min(own, default=0) < 0
        advances = _advances(own, moves if step is not None and "epoch" not in places else laps)
        if advances > most and not may_be_rank and 0 < max(counts) < _MAX_COUNT:
            best, most = index, advances
    if best is None:
        return
    if step is not None and step < best:
        places.setdefault("epoch", step)
    layout.counter, places["step"], layout.names["step"] = "batch", best, labels[best]
