"""Trouble outside the judged loss and norm. A log that ends in it does not show health."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.entry import Entry

_NAN = re.compile(
    r"\bnans?\b|non-?finite|(?:loss|training)\w* (?:has )?(?:exploded|diverged)"
    r"|(?:overflow|floatingpoint)error:|invalid numeric entries"
)
# A bare NaN is usual in a table of metrics, for a class with no samples.
_ALARM = re.compile(
    "found|detect|contain|encounter|occur|produc|diverg|warn|error|exception|loss|grad"
)
_MAX_KINDS = 1000
WORDS = "words"  # the kind of all messages, which a later loss answers
_SKIPS = "steps that are not applied"
VANISHED_SCALE = "a value that has halved to 1 or less, as a loss scale does (see --loss-scale)"
_WON, _VANISHED = "a discriminator's loss of 0", "a loss most of whose parts are 0"


def speaks_of_nan(text: str) -> bool:
    text = text[:1000].lower()  # which is several times faster than ignoring case
    return bool(_NAN.search(text) and _ALARM.search(text))


@dataclass
class _Streak:
    length: int = 0
    longest: int = 0  # of those that ended
    quote: str = ""


class Alarms:
    """Some runs print a few all along, so it takes twice as many as they have recovered from."""

    def __init__(self) -> None:
        self.streaks: dict[Hashable, _Streak] = {}
        self._lowest: dict[Hashable, float] = {}

    def see(
        self, kind: Hashable, entry: Entry, is_minor: bool = False, what: str = "a NaN or a blow-up"
    ) -> None:
        """A minor metric may flicker, so it is taken to have recovered once before."""
        if len(self.streaks) >= _MAX_KINDS:
            self.streaks.clear()
        streak = self.streaks.setdefault(kind, _Streak(longest=is_minor))
        if not streak.length:
            shown = entry.text.strip()[:120]
            streak.quote = f"Line {entry.line} reports {what}, and no recovery follows: {shown}"
        streak.length += 1

    def has_blown_up(self, kind: Hashable, other: float, loss: float | None) -> bool:
        """Of a loss that is not the one judged. Overfitting raises it, but by far less."""
        if len(self._lowest) >= _MAX_KINDS:
            self._lowest.clear()
        lowest = self._lowest[kind] = min(self._lowest.get(kind, math.inf), max(abs(other), 1.0))
        return other > min(300 * lowest, 1e9 * max(abs(loss or 0), 1.0))

    def bear(self, kind: Hashable) -> None:
        """Of what looks like trouble, but has been so from the start."""
        if len(self.streaks) < _MAX_KINDS:
            self.streaks.setdefault(kind, _Streak()).longest += 1

    def see_terms(self, entry: Entry) -> None:
        """A term at 0 gives no gradient, and the sum of the terms hides it."""
        if entry.discriminator_loss is not None:
            self.see_if(_WON, entry, 0 <= entry.discriminator_loss < 1e-3)
        if entry.zero_parts is not None:
            self.see_if(_VANISHED, entry, entry.zero_parts > 0.5)

    def see_if(self, what: str, entry: Entry, holds: bool, kind: str = "") -> None:
        """Of a state that counts once it has held for three lines of a kind in a row."""
        if holds:
            self.see((what, kind), entry, is_minor=True, what=what)
        else:
            self.streaks.pop((what, kind), None)

    def see_skips(self, entry: Entry, shows_them: bool) -> None:
        """A loop that accumulates gradients applies few of its steps all along."""
        if shows_them:
            self.see(_SKIPS, entry, is_minor=True, what=_SKIPS)
        else:
            self.answer(_SKIPS)

    def answer(self, kind: Hashable) -> None:
        if streak := self.streaks.get(kind):
            streak.longest, streak.length = max(streak.longest, streak.length), 0

    def doubt(self) -> Diagnosis | None:
        lasting = (each for each in self.streaks.values() if each.length > 2 * each.longest)
        advice = "Log the training loss and the gradient norm at each step, to see where it begins."
        return next((Diagnosis("unclear", None, each.quote, advice) for each in lasting), None)
