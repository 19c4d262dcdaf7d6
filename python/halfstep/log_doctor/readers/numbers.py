"""Finds the numbers in a line of text."""

import re

# It begins with a set of characters, which lets the search leap over all others.
NUMBER = re.compile(
    r"([-+.\dnNiI](?<![a-z]-)"
    # Digits that follow a letter are part of a name, unless the name is a counter's.
    r"(?:(?<![\w.].)|(?<=[sS]tep.)|(?<=poch.)|(?<=[iI]ter.)|(?<=\b[eE]p.)|(?<=\b[iI]t.)"
    # In "step_20: loss_-2.3" they are values, but not in a path or in "loss_2: 0.5".
    r"|(?<=(?<![\w/-])step_.)(?=\d*:)|(?<=(?<![\w/-])loss_.)(?=\d*\.\d+(?![\d.:=_])))"
    r"(?:(?<=[-+])[.\dnNiI]|(?<![-+]))"
    r"(?:(?<=1)\.#(?:QNAN|SNAN|IND|INF)\d*"  # from Microsoft's C library
    # A comma groups thousands, unless it comes before the milliseconds of a time.
    r"|(?:(?:(?<=[1-9])(?<!\d:.)\d{0,2}(?:,\d{3})+(?!\d)|(?<=\d)\d*)(?:\.\d+)?|(?<=\.)\d+)"
    r"(?:[eE][-+]?\d+)?"
    r"|(?i:(?<=n)an|(?<=i)nf(?:inity)?)(?:\.0|x{3})?(?!\w)))",
    re.ASCII,
)
_BAR_BODY = re.compile(r"%\|[^|]{0,400}\|")
_RUNS_ON = re.compile(r"\.?[\ufffd\0]|\.?[^\t -~\u2502\uff0c\uff1b]+\.?$|[A-Za-z]\d")
MAX_ANALYSED = 10_000  # characters of a line of text


def split(text: str) -> tuple[list[str], list[str]]:
    """The texts before, between and after a line's numbers, and the numbers."""
    text = text[:MAX_ANALYSED]
    parts = NUMBER.split(_BAR_BODY.sub("%||", text) if "%|" in text else text)
    return parts[::2], parts[1::2]


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # "1,000", "1.#INF", Lightning's "nan.0", or PaddleOCR's "nanxxx"
        if "#" in text:
            return float(text.partition("1")[0] + ("inf" if "INF" in text else "nan"))
        return float(text.replace(",", "").removesuffix(".0").rstrip("x"))


def is_damaged(gaps: list[str], index: int) -> bool:
    after = gaps[index + 1]
    is_last = index + 2 == len(gaps)
    if gaps[index].endswith(("\ufffd", "\0")):
        return True
    return bool(_RUNS_ON.match(after)) and not (is_last and after[0] > "~" and after[0] != "\ufffd")
