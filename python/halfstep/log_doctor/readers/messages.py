"""Skips and stops that a log announces in words."""

import math
import re

from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import Notes
from halfstep.log_doctor.readers.layout import from_log2, is_power_of_two
from halfstep.log_doctor.readers.names import meaning
from halfstep.log_doctor.readers.numbers import NUMBER, number
from halfstep.log_doctor.trainers import DEEPSPEED_FUSED

HINT = (
    r"skip|overflow|scal[ei]|collapsed|error|exception|updat|detected|stopping|abort|exiting"
    r"|terminating|diverged|found.?inf|grad|amp|fp16|溢出"
)

_VALUE = r"(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)(?!\.?\d|[\d.eE+-]*[^\s!-~])"
NOT_FINITE = r"(?:\b(?:nans?|infs?|infinite|infinity|non-?finite|not finite)\b)"
_UNIT = r"(?:optimi[sz]er[ .]|gradient |weight )?(?:step|update|updating|batch|iteration|iter)\b"
_SOURCE_CODE = re.compile(
    r"^\s*(?:raise|if|assert|print\(|logg\w+\.\w+\(|f?['\"].*\{\w)|^\s*File \""
)
_CAUSE = re.compile(rf"(?i){NOT_FINITE}|overflow|\bnorm\b|\bspike|invalid (?:loss|grad)")
# The verb, with a step or nothing as its object. It is no metric's name, and follows no count.
_VERB = r"(?<!\bno )(?<!\bnot )(?<!\bnone )(?<!\b0 )(?<!nothing to )\bskip(?:ped|ping)?\b"
_NO_OBJECT = (
    r"(?= *$|[.!,;\])](?!\w)| *[(\[|-](?<=\s.)| (?:due|because|as|for|on|at|by)\b"
    r"|: (?![-+.\d\[]|(?:true|false|yes|no|none)\b))"
)
LOWERED = r"\b(?:reduc|lower|decreas|halv)(?:ed|ing|e(?= to))"
_SKIP = re.compile(
    rf"(?i)\bskipping\b(?! \d+ (?!steps?\b|updates?\b|batch))"
    rf"|{_VERB}(?: (?:this |the |current )*{_UNIT}(?![:=])|{_NO_OBJECT})"
    rf"|{_UNIT}(?: \d+)?(?: was| is| will be)? skipped\b(?![:=]| \w+:)"
    r"|\b(?:do not|not) updat|overflow detected, (?:ignoring|setting)"
    rf"|{_UNIT}(?:\(\))?(?: was)? (?:dropped|discarded|ignored|not (?:run|taken|applied|called))\b"
    rf"|{LOWERED}.{{0,30}}scale|scale.{{0,40}}{LOWERED}"  # which a scaler does at each skip
)
# A batch may be skipped for its data, so only a step or an update needs no cause.
_STEP = r"(?:optimi[sz]er )?(?:step|update)\b"
_PLAIN_SKIP = re.compile(
    rf"(?i){_VERB} (?:the |this )?{_STEP}(?![:=])"
    rf"|\b{_STEP}(?: \d+:?)?(?: was)? skipped[.!\"]? *$|(?-i:\bSKIP(?:PED)?\]? *$)"
    rf"|{LOWERED} (?:the )?loss.scale to|(?:loss.scale|gradscaler) {LOWERED}"
)
_FLAG = re.compile(r"(?i)([\w/]+)(?: cond)?['\"]?(?: ?[=:] ?| is )(true|false)\b")
_NEW_SCALE = re.compile(
    rf"(?i)(?:(?:{LOWERED}|setting|new)[\w ]{{0,30}}?(?:to:? |scale ?[=:] ?)+"
    rf"|scaler?:? (?:is )?now (?:at )?){_VALUE}"
    rf"|(?:Attempted loss scale|current scale is): {_VALUE}, ?(?:but|decrease)"
)
_SCALE_MOVE = re.compile(
    rf"(?i)((?:loss|grad|amp).?scale|scaler)?(?(1)|(?:scale|\bamp\b|\bfp16\b))"
    rf"[a-z :=]{{1,30}}{_VALUE} ?(?:[-=]+>|\u2192|to) ?{_VALUE}"
)
_LEAST_PLAIN_SCALE = 1024  # which no other kind of scale reaches
_GAVE_UP = re.compile(
    r"(?:Error|Exception): .{0,40}(?:Minimum loss scale reached|loss scale already at minimum"
    r"|gradients are inconsistent|grad_scale is too small)|gradients at all steps are invalid"
    r"|halfstep: step=\d+ collapsed(?: after (\d{1,15}) skipped)?"
)
_STOPPED_AT_NAN = re.compile(
    rf"(?i)(?:Error|Exception): (?=.{{0,400}}(?:loss|grad|backward|diverg)).{{0,400}}{NOT_FINITE}"
    rf"|loss.{{0,20}}{NOT_FINITE}.{{0,20}}(?:stopping|abort|exiting)|inf/nan during batch_number"
    r"|Invalid loss, terminating training"
)
_DIVIDED_BY_SCALE = re.compile("ZeroDivisionError: float division")  # apex has no floor
_FUSED_STEP = re.compile(r"Grad overflow on iteration:? (\d{1,15})(?!\d|[^\s!-~])")
_FUSED_SCALE = re.compile(
    rf"(?:(Reducing|Increasing) dynamic loss scale from \S+ to|Keeping dynamic loss scale at"
    rf"|Using static loss scale of:) {_VALUE}"
)
_SCALER = re.compile(r"loss scaler ([1-9]\d{0,2}) ")
_PLACE = re.compile(
    r"(?:NaN|Inf) detected in output of .{1,300}|overflow in param \S{1,200}"
    r"|found (?:NaN|Inf) in local (?:forward loss|grad norm)"
)


def is_source_code(text: str) -> bool:
    """As a traceback quotes it."""
    return bool(_SOURCE_CODE.match(text))


def could_announce(text: str) -> bool:
    """Whether any line of this shape could be a message."""
    patterns = (
        _PLACE,
        _GAVE_UP,
        _DIVIDED_BY_SCALE,
        _STOPPED_AT_NAN,
        _SKIP,
        _SCALE_MOVE,
        _FLAG,
        _FUSED_STEP,
        _FUSED_SCALE,
    )
    texts = (text, NUMBER.sub("nan", text)) if re.search(HINT, text.lower()) else ()
    return any(pattern.search(each) for each in texts for pattern in patterns)


def _skip_flag(text: str) -> bool | None:
    """As in "skipped=True"."""
    for name, value in _FLAG.findall(text):
        if (found := meaning(name)) and found.role == "skipped":
            return bool(value.lower() == "true")
    return None


class Messages:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        # DeepSpeed's fused optimizer tells one skip in three lines, the first with its step.
        self._fused_step: int | None = None
        self._fused = self._has_apex_skip = False
        self._fall_shape = ""  # of the last line in which the loss scale fell

    def read(self, entry: Entry) -> bool:
        """Adds what the entry's words say to it. Returns whether they said anything."""
        text = entry.text
        if is_source_code(text):
            return False
        if place := _PLACE.search(text):
            self._notes.add(f"The trainer names a place: {place[0]}", "place")
        if match := _GAVE_UP.search(text):
            entry.stopped, entry.skipped = True, int(match[1]) if match[1] else None
            return True
        if self._has_apex_skip and _DIVIDED_BY_SCALE.match(text):
            entry.stopped = True
            return True
        if _STOPPED_AT_NAN.search(text):
            entry.stopped, entry.loss, entry.series, entry.grad_norm = True, math.nan, "", None
            return True
        if entry.trainer is DEEPSPEED_FUSED and (self._fused or _FUSED_STEP.search(text)):
            return self._read_fused(entry)
        if (entry.skipped, entry.skipped_so_far, entry.skip_count) != (None, None, None):
            return False
        if entry.step is not None and (flag := _skip_flag(text)) is not None:
            entry.skipped = int(flag)
            return flag
        is_plain = _PLAIN_SKIP.search(text) and "accumul" not in text.lower()
        fallen = self._fallen_scale(text)
        if fallen is None and not (_SKIP.search(text) and (is_plain or _CAUSE.search(text))):
            return False
        entry.skipped = 1
        self._has_apex_skip |= entry.trainer.name == "apex"
        # "The loss is nan, skipping" belongs to no series.
        if entry.step is None or not math.isfinite(entry.loss or 0):
            entry.series, entry.loss, entry.grad_norm = "", None, None
        if fallen is not None:
            entry.loss_scale = fallen
        elif match := _NEW_SCALE.search(text):
            scale = number(match[1] or match[2])
            entry.loss_scale = from_log2(scale) if "lg_" in match[0] else scale
        if match := _SCALER.search(text):
            entry.engine = f"loss scaler {match[1]}"
        return True

    def _fallen_scale(self, text: str) -> float | None:
        """As in "scale 1024 -> 512". A scaler lowers it only at a skip, whatever the words are."""
        match = _SCALE_MOVE.search(text)
        if not match or (new := number(match[3])) >= (old := number(match[2])):
            return None
        shape = NUMBER.sub("#", text)
        is_large = old >= _LEAST_PLAIN_SCALE and is_power_of_two(old)
        if not (match[1] or is_large or _CAUSE.search(text) or shape == self._fall_shape):
            return None
        self._fall_shape = shape
        return new

    def _read_fused(self, entry: Entry) -> bool:
        entry.step = entry.loss_scale = None
        if match := _FUSED_STEP.search(entry.text):
            self._fused, self._fused_step = True, int(match[1]) + 1
        elif match := _FUSED_SCALE.search(entry.text):
            step, self._fused_step = self._fused_step, None
            if step is not None:
                entry.counter, entry.step, entry.skipped = "step", step, 1
            if step is not None or match[1] == "Increasing":
                entry.loss_scale = number(match[2])
                return True
        return False
