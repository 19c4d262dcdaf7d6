"""Words that may tell of skips, in a line that was read as none.

People word these freely, so a line needs only a trouble and its subject, in any order. That is too
loose to count as a skip, and only keeps a log that is full of them from passing for healthy.
"""

import re

from halfstep.log_doctor.readers.messages import LOWERED, NOT_FINITE, is_source_code

_NOT_APPLIED = r"(?<![\w/])reject|discard|\bno update|not (?:taken|applied|stepped|updated)"
# Each is a trouble, and the subjects that make it one of the optimizer's.
_TROUBLES = [
    (re.compile(trouble), re.compile(subject))
    for trouble, subject in (
        (r"overflow|溢出|found_inf", ""),
        ("patience not yet exhausted", ""),  # SpeechBrain, at each loss that is not finite
        (rf"{NOT_FINITE}(?![ -]norm)", r"grad|scal|norm|loss|found|detect|encounter|occur"),
        (r"skip|\bbad\b|invalid|explo[ds]|corrupt", r"grad|scal"),
        (rf"{LOWERED}|drop(?:s|ped|ping)?\b|back\w* ?off", r"\b(?:(?:grad|loss_)?scaler?|amp)\b"),
        (_NOT_APPLIED, r"\b(?:step|update|grad)"),
    )
]
_NO_TROUBLE = re.compile(
    r"(?<![\w.])(?<!step )(?:0|no(?! update)|none|not(?! finite| yet| \w+(?:ed|en)\b)"
    r"|nothing|false|ok)(?![\w.])|not (?:skipped|detected)|accumul|\b(?:clip|max|best)\w*\W+inf"
    r"|found in input tensor"  # tensorboardX, of any metric
)
_TENTH_OR_MORE = r"(?<![\d.])\d\d+(?:\.\d+)?%"
_APPLIED = r"\b(?:stepped|updated|applied|(?:grad|step)s?_ok|(?:is_|grads?_)?finite)\b"
_MENTION = re.compile(rf"skip|overflow|(?:inf|nan|finite) grad|溢出|{_APPLIED}|\binf ?=")
_MANY_SKIPS = re.compile(
    rf"{_APPLIED}\W{{1,4}}(?:false|0)(?![\w.])|\binf ?= ?true|"
    rf"(?:skip|overflow)[a-z]*[ _]?(?:rate|ratio|frac\w*)\W{{1,4}}(?:0\.[1-9]|1\.0)\d*(?![\d%e])"
    rf"|(?:skip|overflow)\w*\W{{1,4}}{_TENTH_OR_MORE}|{_TENTH_OR_MORE}[ a-z]{{1,20}}skipped"
)


def _names_a_trouble(words: str) -> bool:
    return any(trouble.search(words) and subject.search(words) for trouble, subject in _TROUBLES)


def could_speak_of_skips(text: str) -> bool:
    """Whether a line of this shape is worth the two tests below."""
    words = text.lower()
    return bool(_MENTION.search(words)) or _names_a_trouble(words[:1000])


def shows_many_skips(text: str) -> bool:
    """Whether a record gives a large share of skips, or says that its step was not applied."""
    return bool(_MANY_SKIPS.search(text[:1000].lower()))


def speaks_of_skips(text: str) -> bool:
    """Of a line that is no record. A count of 0 tells of none."""
    words = text[:1000].lower()
    return _names_a_trouble(words) and not (_NO_TROUBLE.search(words) or is_source_code(text))
