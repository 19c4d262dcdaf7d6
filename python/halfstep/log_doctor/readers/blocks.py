"""Joins the lines of one record that is printed as a block, with a value on each line."""

import re
from collections.abc import Iterator

_MAX_LINES = 200
_RULE = re.compile(r"-{5,}")
_CELLS = re.compile(r"\| *([^|]*?) *\| *([^| ]*) *\|")
_OPEN_DICT = re.compile(r"[^{]{0,200}\{'[^{}]*,")
_DICT_ITEM = re.compile(r"'[^{}]*[,}]")


class Blocks:
    """A block is a JSON object, a pretty-printed dict, or the box of OpenAI's and SB3's loggers."""

    def __init__(self) -> None:
        self._lines: list[tuple[int, str]] = []

    def takes(self, bare: str) -> bool:
        """Whether the line, with no space around it, is for `add`."""
        if self._lines or bare == "{":
            return True
        return bare[-1] in ",-" and bool(_OPEN_DICT.fullmatch(bare) or _RULE.fullmatch(bare))

    def add(self, line: int, bare: str) -> Iterator[tuple[int, str]]:
        """Gives a block as one line once it is closed, and other lines as they are."""
        if self._lines and not self._continues(bare):
            yield from self.release()
        if not self.takes(bare):
            yield line, bare
            return
        self._lines.append((line, bare))
        first = self._lines[0][1]
        if len(self._lines) > 1 and not _RULE.fullmatch(first) and bare.endswith(("}", "},")):
            lines, self._lines = self._lines, []
            yield lines[0][0] + (first == "{"), " ".join(t for _, t in lines).removesuffix(",")

    def _continues(self, bare: str) -> bool:
        first = self._lines[0][1]
        if len(self._lines) > _MAX_LINES:
            return False
        if first == "{":
            return bare[0] == '"' or bare in ("}", "},")
        return bool((_CELLS if _RULE.fullmatch(first) else _DICT_ITEM).fullmatch(bare))

    def release(self) -> Iterator[tuple[int, str]]:
        """A box needs no last line, as a log may be cut off in one."""
        lines, self._lines = self._lines, []
        if len(lines) > 1 and _RULE.fullmatch(lines[0][1]):
            yield lines[1][0], _as_one_line([text for _, text in lines[1:]])
        else:
            yield from lines


def _as_one_line(rows: list[str]) -> str:
    """A name with no value, such as "eval/", heads those that follow it."""
    items, heading = [], ""
    for name, value in (match.groups() for match in map(_CELLS.fullmatch, rows) if match):
        if value:
            items.append(f"{heading if heading == 'eval/' else ''}{name}={value}")
        else:
            heading = name
    return " | ".join(items)
