"""A whole history on one line, as `print(losses)` leaves it, or as a row of a table."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise, zip_longest

from halfstep.log_doctor.readers.fields import name_before
from halfstep.log_doctor.readers.json_rows import Row
from halfstep.log_doctor.readers.names import meaning
from halfstep.log_doctor.readers.numbers import NUMBER, number

_FEWEST = 5  # values; fewer are the terms of one step's loss
_LIST = re.compile(rf'([,;\t])(?: *"?[-+\w.()]{{1,50}}"?\1){{{_FEWEST - 2}}}')


def delimiter_in(text: str) -> str | None:
    """Of what may be a list."""
    return match[1] if (match := _LIST.search(text)) else None


def rows_of_lists(text: str, delimiter: str, is_first: bool) -> Iterator[Row]:
    """Gives nothing unless each of the line's numbers is in a list. One with no name is taken for
    the loss only on a file's first line."""
    parts = NUMBER.split(text.replace('"', ""))
    gaps, numbers = parts[:-1:2], parts[1::2]
    between = re.compile(rf"\)?{delimiter} *(?:tensor\(|np\.float\d\d\()?")
    starts = [n for n, gap in enumerate(gaps) if not n or not between.fullmatch(gap)]
    lists = {
        name_before(gaps[start].rstrip(f"{delimiter} ")): numbers[start:end]
        for start, end in pairwise([*starts, len(numbers)])
    }
    if any(len(values) < _FEWEST for values in lists.values()):
        return
    if is_first and [*lists] == [""] and 2 * sum(not number(x) % 1 for x in numbers) < len(numbers):
        lists = {"loss": numbers}
    has_counter = any(found.is_counter for found in map(meaning, lists) if found)
    empty_cells = 0 if parts[-1].strip(f"{delimiter} ") else parts[-1].count(delimiter)
    rows = chain(zip_longest(*lists.values()), [(None,) * len(lists)] * empty_cells)
    for place, values in enumerate(rows, 1):
        row: Row = {name: text and number(text) for name, text in zip(lists, values, strict=True)}
        yield row if has_counter else row | {"steps": place}
