"""A whole history on one line, as `print(losses)` leaves it, or as a row of a table."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise, zip_longest

from halfstep.log_doctor.readers.json_rows import Row
from halfstep.log_doctor.readers.names import meaning
from halfstep.log_doctor.readers.shapes import NUMBER, name_before, number

FEWEST = 5  # values; fewer are the terms of one step's loss
_COMMA = re.compile(r"\)?, ?(?:tensor\(|np\.float\d\d\()?")


def rows_of_lists(text: str, is_first: bool) -> Iterator[Row]:
    """Gives nothing unless each of the line's numbers is in a list. One with no name is taken for
    the loss only on a file's first line."""
    parts = NUMBER.split(text)
    gaps, numbers = parts[:-1:2], parts[1::2]
    starts = [n for n, gap in enumerate(gaps) if not n or not _COMMA.fullmatch(gap)]
    lists = {
        name_before(gaps[start].removesuffix(",")): numbers[start:end]
        for start, end in pairwise([*starts, len(numbers)])
    }
    if any(len(values) < FEWEST for values in lists.values()):
        return
    if is_first and [*lists] == [""] and not any(map(str.isdigit, numbers)):
        lists = {"loss": numbers}
    has_counter = any(found.is_counter for found in map(meaning, lists) if found)
    empty_cells = 0 if parts[-1].strip(",") else len(parts[-1])
    rows = chain(zip_longest(*lists.values()), [(None,) * len(lists)] * empty_cells)
    for place, values in enumerate(rows, 1):
        row: Row = {name: text and number(text) for name, text in zip(lists, values, strict=True)}
        yield row if has_counter else row | {"steps": place}
