"""Parts a line that holds many records, as a paste that has lost its line breaks does."""

import re
from collections import Counter
from itertools import pairwise

from halfstep.log_doctor.readers.numbers import NUMBER

_FEWEST = 4  # records
_LOSS = re.compile(r"(?i)loss\W*$")


def records_in(text: str) -> list[str]:
    """A record begins wherever the line's first words come again, as far as its loss."""
    if text.count("oss") < _FEWEST:
        return [text]
    parts = NUMBER.split(text.replace("\\n", " "))  # as in the repr of a string
    gaps = parts[:-1:2]
    loss = next((n for n, gap in enumerate(gaps) if _LOSS.search(gap[-40:])), None)
    if loss is None or loss > 100:
        return [text]
    lead, head = gaps[0].lstrip("'\" "), gaps[1 : loss + 1]
    later = range(loss + 1, len(gaps))
    starts = [n for n in later if gaps[n].endswith(lead) and gaps[n + 1 : n + loss + 1] == head]
    # The losses of one step have other words between them, as in "loss 2.3 box loss 1.2".
    for usual, count in Counter(gaps[n] for n in starts).most_common(1):
        if count >= _FEWEST - 1:
            for n in starts:
                parts[2 * n] = lead if gaps[n] == usual else gaps[n]
            parts[0] = lead
            return ["".join(parts[2 * a : 2 * b]) for a, b in pairwise([0, *starts, len(parts)])]
    return [text]
