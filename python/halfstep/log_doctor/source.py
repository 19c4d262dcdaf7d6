"""Opens a file as people save it, and hands its content to the right reader."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import chardet
import filetype

from halfstep.log_doctor import trainers
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import MAX_LINE, WHAT_TO_PASS, LogError, Notes
from halfstep.log_doctor.readers import events, json_rows
from halfstep.log_doctor.readers.columns import Objects
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.readers.lines import Lines
from halfstep.log_doctor.readers.nearby import Nearby

Take = Callable[[list[Entry]], object]

_HEAD = 1 << 16
_CODECS: dict[str, Callable[[Any], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
# Names and numbers are ASCII, so any other encoding reads as UTF-8 with a few marked bytes.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# An array of rows or of values, or an object that holds arrays or numbered rows, and is not plainly
# the first of many lines.
_JSON_DOCUMENT = re.compile(
    r'\s*(?:\[\s*(?:\{\s*"|\[\s*[\[\d]|(?:-?\d+\.[\de+-]+,\s*){3})'
    r'|\{(?![^\n]*\n\{)\s*"(?:(?i:epoch|step|iter)?.?\d+":\s*\{|[^"]*":\s*\{\s*"\d+":)'
    r'|\{\s*"(?:[^\n\[]*\[[^\n]*\s*\Z|[^\n]*?": ?\[\{"|(?s:.*?)": \[\r?\n))'
)
_REMARK = re.compile(r"(?m)^(?:```|#|//).*\n?")  # as a paste has around a document


class _Filled(io.RawIOBase):
    """Fills each read, even from a pipe, and ends quietly where a compressed file is cut off."""

    def __init__(self, file: Any, notes: Notes, on_progress: Callable[[], object]) -> None:
        self._stream = file
        self._notes, self._on_progress = notes, on_progress

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        try:
            while size < len(buffer) and (data := self._stream.read1(len(buffer) - size)):
                buffer[size : size + len(data)] = data
                size += len(data)
        except EOFError:
            self._notes.add("The compressed file is cut off. It was read up to the cut.")
        except (gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
            raise LogError(f"its compressed data is damaged: {error}.") from None
        self._on_progress()
        return size


def _read_lines(text: io.TextIOWrapper, line: int, lines: Lines, notes: Notes) -> None:
    """A carriage return ends a line, but only a line feed counts in its number."""
    while piece := text.readline(MAX_LINE + 1):
        if len(piece) > MAX_LINE and piece[-1] not in "\r\n":
            while piece and piece[-1] not in "\r\n":
                piece = text.readline(MAX_LINE)
            limit = f"it is over the limit of {MAX_LINE:,} characters"
            notes.add(f"Line {line} was left out: {limit}.", "length")
        else:
            lines.read(line, piece.rstrip("\r\n"), cut_off=piece[-1] not in "\r\n")
        line += piece.endswith("\n")
    lines.finish()


def _rows_to(take: Take, objects: Objects) -> Callable[[int, json_rows.Row], None]:
    nearby = Nearby(take)

    def take_row(line: int, row: json_rows.Row) -> None:
        if entries := objects.read(line, row):
            nearby.pass_on(entries)

    return take_row


def read(
    file: BinaryIO, given: Given, notes: Notes, take: Take, on_progress: Callable[[], object]
) -> str | None:
    """Gives `take` the entries of each line. Returns what the file is, if it is plainly no log."""
    data = io.BufferedReader(_Filled(file, notes, on_progress), _HEAD)
    if codec := _CODECS.get(filetype.guess_extension(data.peek(_HEAD))):
        data = io.BufferedReader(_Filled(codec(data), notes, on_progress), _HEAD)
    head = data.peek(_HEAD)
    if events.MARK in head[:64]:
        with tempfile.TemporaryDirectory() as folder:  # its reader takes only a path
            copy = Path(folder, "events")
            with copy.open("wb") as out:
                shutil.copyfileobj(data, out)
            objects = Objects(notes, given, trainers.TENSORBOARD)
            events.read_events(copy, notes, _rows_to(take, objects))
        return None
    if filetype.guess_extension(head) in ("zip", "xlsx", "ods"):
        return f"it is a PyTorch checkpoint, a workbook or another zip archive. {WHAT_TO_PASS}"

    found = chardet.detect(head, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = found["encoding"] or "utf-8"  # it takes colour codes for binary data
    text = io.TextIOWrapper(data, encoding, errors="replace", newline="")
    start, line, broke = head.decode(encoding, "replace"), 1, False
    lines = Lines(notes, given, take)
    if _JSON_DOCUMENT.match(_REMARK.sub("", start)):
        kind = trainers.TRAINER_STATE if '"log_history"' in start else trainers.JSON
        take_row = _rows_to(take, Objects(notes, given, kind))
        line, broke = json_rows.read_document(text, notes, take_row, lines.read)
        if broke:
            notes.add(f"The JSON breaks at line {line}. Any later lines were read one by one.")
        line += 1
    used = notes.loss_lines.used
    _read_lines(text, line, lines, notes)
    if broke and notes.loss_lines.used == used:
        notes.damage = f"The JSON is damaged at line {line - 1}, and no later loss could be read."
    if not head and not codec:
        return "it is empty. Most trainers log to standard error, so redirect that too: 2>&1."
    return f"it is binary, not text. {WHAT_TO_PASS}" if "\0" in start and not broke else None
