"""Rows under a header: a CSV file, or a table that a trainer prints."""

import contextlib
import csv
import math
import re
import unicodedata

from halfstep.log_doctor import trainers
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import LogError, Notes
from halfstep.log_doctor.readers.columns import Columns, Objects, note_names
from halfstep.log_doctor.readers.counters import REDRAWN
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.readers.names import HELD_OUT, TRAINING

_SHOWS_A_VALUE = re.compile(
    r"(?i)(?:^|[\s=\[(]|(?<!\d):)(?:[-+]?\.?\d[\d.e+-]*|nan|inf)[\s\])}%']*$|(?<!\d)[=:]\s*\d"
)
_QUALIFIERS = {*TRAINING, *HELD_OUT, "grad", "gradient", "learning", "total", "avg", "global"}
_YOLO_LOSSES = {"box", "giou", "obj", "cls"}
_NO_VALUE = {"", "-", "--", "n/a", "na", "#n/a", "none", "null", "no log", "\u2013", "\u2014"}
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "#num!": math.nan, "\u221e": math.inf}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
_DECIMAL = {mark: re.compile(rf"[-+]?[\d.,]*\{mark}\d+(?:[eE][-+]?\d+)?") for mark in ".,"}
_SPACING = str.maketrans("\u2212", "-", " '\u2019\u00a0\u202f\u2009")
_FROM_C = re.compile(r"-?(?:nan\(\w*\)|1\.#(?:qnan|snan|ind|inf)\d*)")  # Microsoft's library
_COUNT_OF_TOTAL = re.compile(r"(\d+)/\d+")
_PRINTED_CELL = re.compile(r"\[[-+\w., ]*\]|\S+")  # a list of a loss's terms is one cell
_MAX_MISFITS = 3  # lines of another width before the first row; after more, it was no header
_BARE_ROW = re.compile(r"(?i)\d+ *([,;\t]) *(\d+ *\1 *)?(?:-?\d+\.\d+(?:e[-+]?\d+)?|nan|inf)\s*")


def _printed_names(line: str) -> list[list[str]]:
    """Wide gaps may part names that have spaces in them, or else every space does."""
    words: list[str] = []
    for word in line.split():
        if words and words[-1].lower() in _QUALIFIERS:
            words[-1] += f" {word}"
        else:
            words.append(word)
    if "gpu_mem" in line.lower():  # YOLO's header does not say that these are losses
        return [[f"{name}_loss" if name.lower() in _YOLO_LOSSES else name for name in words]]
    aligned = re.split(r"\s{2,}", line.strip())
    return [aligned, words] if 1 < len(aligned) < len(words) else [words]


def _is_text(cells: list[str]) -> bool:
    """The commas of a sentence, of a call that a traceback quotes, or after a setting."""
    metrics = [cell.rpartition(" - ")[2] for cell in cells]
    is_open = any(name.count("(") != name.count(")") for name in metrics)
    is_long = any(name.count(" ") > 7 for name in metrics[:2])
    return is_open or is_long or any("=" in name.partition("(")[0] for name in metrics[:2])


def find_header(line: str, given: Given, notes: Notes) -> "list[Table]":
    """The tables with a measure in them that the line could be the header of, widest last."""
    indent = len(line) - len(line.lstrip())
    is_comment, line = line.startswith("#"), line.lstrip("# ")
    dialect = None
    with contextlib.suppress(csv.Error):
        dialect = csv.Sniffer().sniff(line[:2000], ",;\t|")
    try:
        rows = [next(csv.reader([line], dialect))] if dialect else _printed_names(line.strip('"'))
    except csv.Error:
        return []
    tables = []
    for cells in rows:
        names = [" ".join(cell.split()) for cell in cells]
        # A wide header may have a few names such as "mAP 0.5".
        values = sum(bool(_SHOWS_A_VALUE.search(name)) for name in names if " - " not in name)
        if values > (len(names) // 5 if dialect else 0) or (dialect and _is_text(names)):
            continue
        trainer = trainers.CSV if dialect else trainers.recognise(line)
        if {"epoch", "step"} <= {*names} and (names == sorted(names) or names[-1] == "step"):
            trainer = trainers.LIGHTNING_CSV
        columns = Columns(names, given, trainer)
        has_counter = any({"step", "epoch"} & layout.places.keys() for layout in columns.layouts)
        may_be_prose = not (dialect or has_counter or len(names) == 1)
        if (columns.measures or columns.is_long) and not may_be_prose:
            if dialect and is_comment:  # numpy.savetxt puts spaces under any header
                tables.append(Table(columns, "", given, notes))
            tables.append(
                Table(columns, dialect.delimiter if dialect else "", given, notes, indent)
            )
    return tables


def assume_header(row: str, notes: Notes) -> "list[Table]":
    """A table, if the row is a count or two and one value, as in a loss file with no header."""
    match = _BARE_ROW.fullmatch("0,0.0" if row == ",0" else row)  # pandas' head of a bare series
    if not match:
        return []
    names = ["epoch", "step", "loss"] if match[2] else ["step", "loss"]
    notes.add(f"Its columns have no header, so they were taken for: {', '.join(names)}.")
    return find_header(match[1].join(names), {}, notes)


class Table:
    """One that is printed, with spaces between its cells, has no delimiter."""

    def __init__(
        self, columns: Columns, delimiter: str, given: Given, notes: Notes, indent: int = 0
    ) -> None:
        self._indent = indent  # of the header
        self._columns, self._delimiter, self._given, self._notes = columns, delimiter, given, notes
        self._objects = Objects(notes, given, trainers.CSV)
        self._counters = {
            index
            for layout in columns.layouts
            for role, index in layout.places.items()
            if role in ("step", "epoch")
        }
        self._losses = {index for layout in columns.layouts for index in layout.losses}
        self._decimal_mark: str | None = None
        self._has_rows = False
        self._misfits = 0
        self._next: list[str] = []  # for the reader, which is slow to make anew for each line
        lines = iter(self._next.pop, None)
        self._reader = csv.reader(lines, delimiter=delimiter or " ", skipinitialspace=True)

    def _cells(self, text: str) -> list[str]:
        if not self._delimiter:
            text = text.replace("No log", "-")
            cells = _PRINTED_CELL.findall(text) if "[" in text else text.split()
            # pandas prints an index to the left of the header.
            has_index = len(cells) == len(self._columns.names) + 1 and cells[0].isdigit()
            return cells[1:] if has_index and text[: self._indent].strip() == cells[0] else cells
        self._next.append(text)
        try:
            return next(self._reader)
        except (csv.Error, IndexError):  # a quote that is never closed asks for another line
            return []

    def read(self, line: int, text: str, cut_off: bool) -> list[Entry] | None:
        """None if the line is not a row of this table."""
        columns, cells = self._columns, self._cells(text)
        width = len(columns.names)
        if self._delimiter and not self._has_rows and not text.startswith("#"):
            self._misfits += len(cells) != width
        if text.startswith("#") or (len(cells) == 1 and width > 1) or self._misfits > _MAX_MISFITS:
            return None
        if len(cells) < width and (cut_off or not self._delimiter):
            needed = 1 + max(self._counters | self._losses, default=width)
            if cut_off or needed >= len(cells) or not columns.validation:
                return None
            cells = cells[:needed]  # validation's blank cells leave the later ones' places unknown
        if columns.is_long:
            return self._read_long(line, text, cells)
        cells += [""] * (width - len(cells))
        values: dict[int, float | None] = {}
        unread = set()
        for index in columns.indices:
            try:
                values[index] = self._number(cells, index, line)
            except ValueError:
                values[index] = None
                unread.add(index)
        is_blank = all(value is None for value in values.values())
        is_doubtful = unread and not (self._delimiter and (self._has_rows or self._counters))
        if unread and (unread & self._counters or (is_doubtful and unread & self._losses)):
            return None
        if len(cells) > width and self._delimiter and any(map(str.strip, cells[width:])):
            if unread or is_blank:
                return None
            raise LogError(
                f"line {line} has {len(cells)} cells under a header of {width}. If its commas are "
                "decimal marks, save it with semicolons."
            )
        if unread & self._losses:
            self._notes.not_understood(line, text)
            self._notes.silence.see(columns.counters.entry(line, text, values), True)
            return []
        # Of a row of NaNs, pandas leaves its unnamed index, or a pair of quotes.
        lacks_values = self._has_rows and (width == 1 or cells[0].isdigit())
        if is_blank and not lacks_values:  # The header may be only a sentence.
            return None
        entries = columns.entries(line, text, cells, values, self._notes)
        if entries and not self._has_rows:
            self._begin()
        for entry in entries:
            entry.in_bar = not self._delimiter and bool(REDRAWN.search(text))
        return entries

    def _begin(self) -> None:
        self._has_rows = True
        names = self._columns.names
        for layout in self._columns.layouts:
            note_names(layout, self._given, self._notes)
            for index in layout.losses:
                if names.count(names[index]) > 1:
                    raise LogError(f"two columns are named {names[index]!r}. Rename one.")
        if self._columns.is_export and not self._given:
            self._notes.add(
                "TensorBoard's export does not name its metric, so it was taken for the training "
                "loss. If it is the gradient norm, pass --grad-norm Value."
            )

    def _read_long(self, line: int, text: str, cells: list[str]) -> list[Entry] | None:
        columns = self._columns
        if len(cells) != len(columns.names):
            return None
        row: dict[str, object] = dict(zip(columns.names, map(str.strip, cells), strict=True))
        value = columns.value_column or 0
        with contextlib.suppress(ValueError):
            row[columns.names[value]] = self._number(cells, value, line)
        return self._objects.read(line, row, text)

    def _number(self, cells: list[str], index: int, line: int) -> float | None:
        cell = cells[index]
        if self._decimal_mark != "," and "_" not in cell:
            try:
                value = float(cell)
            except ValueError:
                pass
            else:
                if self._decimal_mark or not _GROUPED["."].fullmatch(cell):
                    self._decimal_mark = "." if "." in cell else self._decimal_mark
                    return value
        if cell.startswith("[") and cell.endswith("]"):
            return sum(map(float, cell[1:-1].split(",")))
        text = unicodedata.normalize("NFKC", cell).strip().lstrip("'=").strip('"').lower()
        if text in _NO_VALUE or text in _WORDS:
            return _WORDS.get(text)
        if _FROM_C.fullmatch(text):
            return math.inf if "inf" in text else math.nan
        if match := _COUNT_OF_TOTAL.fullmatch(text):
            return float(match[1])
        text = text.translate(_SPACING).removeprefix("tensor(").removesuffix(")").replace("_", "?")
        self._decimal_mark = self._decimal_mark or _decimal_mark(cells)
        mark = self._decimal_mark
        if mark is None and _GROUPED[","].fullmatch(text) and index not in self._counters:
            if self._delimiter == ";":
                mark = ","
            else:
                raise LogError(
                    f"line {line} has {cell!r}, where the comma may mark thousands or decimals. "
                    "Save the numbers with a decimal point and no grouping."
                )
        if mark == "," and ("," in text or _GROUPED["."].fullmatch(text)):
            return float(text.replace(".", "").replace(",", "."))
        return float(text.replace(",", ""))


def _decimal_mark(cells: list[str]) -> str | None:
    """The mark of the first cell in which it cannot be one of thousands."""
    for cell in cells:
        cell = cell.strip()[:100].translate(_SPACING)
        for mark in ".,":
            has_decimals = cell.count(mark) == 1 and _DECIMAL[mark].fullmatch(cell)
            if has_decimals and not _GROUPED[mark].fullmatch(cell):
                return mark
    return None
