"""Notices a loss scale by how it moves, where no name gives it away."""

from collections.abc import Iterable, Sequence

from halfstep.log_doctor.readers.layout import is_power_of_two
from halfstep.log_doctor.readers.numbers import number

_LOWEST_START = 256.0


def _is_scale(value: float) -> bool:
    return value == 0 or (value > 0 and is_power_of_two(value))


class Halvings:
    """For the lines of one shape. It watches the numbers that have been powers of two all along."""

    def __init__(self, numbers: Sequence[str], known: Iterable[int]) -> None:
        values = {n: number(numbers[n]) for n in {*range(len(numbers))}.difference(known)}
        self._seen = {n: {x} for n, x in values.items() if x >= _LOWEST_START and _is_scale(x)}

    def __bool__(self) -> bool:
        return bool(self._seen)

    def has_hit_bottom(self, numbers: Sequence[str]) -> bool:
        """A size may end at 1 too, but does not come down by degrees."""
        found = False
        for index, seen in [*self._seen.items()]:
            if not _is_scale(value := number(numbers[index])):
                del self._seen[index]
                continue
            if len(seen) < 3:
                seen.add(value)
            found |= 0 < value < 1 or (value <= 1 and len(seen) == 3)
        return found
