"""Finds the logs in a run's or a checkpoint's folder, and judges each."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from halfstep.log_doctor.examine import examine
from halfstep.log_doctor.findings import Findings, precedence
from halfstep.log_doctor.problems import (
    WHAT_TO_PASS,
    LogError,
    LossLines,
    NoRecordError,
    NoSuchNameError,
)
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.readers.names import HELD_OUT, TRAINING, words_of

MAX_DEPTH = 5
MAX_LOGS = 200

_LOG = re.compile(
    r"(?i)(?:.*\.(?:log|out|err)|.*(?:log|std(?:out|err)|output).*\.txt|trainer_state\.json"
    r"|(?:.*(?:log|metrics|results|summary|history|scalars|progress)|(?!.*(?:val|test)).*loss).*"
    r"\.(?:csv|tsv|jsonl?))"
    r"(?:\.(?:gz|bz2|xz))?"
)
# The folder that Lightning, or Trainer before version 5, makes each time it is started.
_ATTEMPT = re.compile(r"\bversion_(\d{1,9})\b|\b[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d[^/\\]*")
_CHECKPOINT = re.compile(r"checkpoint-\d+")


def _logs(root: Path) -> Iterator[list[Path]]:
    """A folder's event files are the parts of one log."""
    for name, folders, files in os.walk(root):
        folder = Path(name)
        # Each checkpoint's trainer_state.json repeats the one before it.
        saved = [each for each in folders if (folder / each / "trainer_state.json").exists()]
        saved = sorted(filter(_CHECKPOINT.fullmatch, saved), key=lambda each: (len(each), each))
        left_out = {*saved[:-1], *HELD_OUT}
        if any(TRAINING.intersection(words_of(each)) for each in folders):  # Loss_train, Loss_val
            left_out |= {each for each in folders if HELD_OUT.intersection(words_of(each)[-1:])}
        is_deep = len(folder.relative_to(root).parts) >= MAX_DEPTH
        folders[:] = [] if is_deep else sorted(f for f in {*folders} - left_out if f[0] != ".")
        paths = [folder / file for file in sorted(files) if (folder / file).is_file()]
        yield from ([path] for path in paths if _LOG.fullmatch(path.name))
        if events := [path for path in paths if "tfevents" in path.name]:
            yield events


def files_of(root: Path) -> list[list[Path]]:
    logs = list(_logs(root))
    if len(logs) > MAX_LOGS:
        raise LogError(f"it holds more than the limit of {MAX_LOGS} logs. Pass one run's folder.")
    return logs


def _opened(paths: list[Path]) -> Iterator[BinaryIO]:
    for path in paths:
        with path.open("rb") as file:
            yield file


def _last_step(findings: Findings) -> int:
    return max((record.step or 0 for record in findings.series), default=0)


def _start(findings: Findings) -> int:
    """The step of the checkpoint that it began from, or 0."""
    steps = sorted({record.step or 0 for record in findings.series})
    return max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0


def _later_attempts(name: str, names: Iterable[str]) -> list[str]:
    def kind(name: str) -> str:
        return _ATTEMPT.sub("*", name).partition("tfevents")[0]

    def age(name: str) -> tuple[int, str]:
        match = _ATTEMPT.search(name)
        return int(match[1] or 0) if match else 0, Path(name).name

    alike = (each for each in names if kind(each) == kind(name) and age(each) > age(name))
    return sorted(alike, key=age)


def _is_superseded(name: str, found: dict[str, Findings]) -> bool:
    """Whether training was taken up again from before its failure, and got at least as far."""
    first_bad, last = found[name].diagnosis.first_bad_step, _last_step(found[name])
    later = list(takewhile(_start, (found[each] for each in _later_attempts(name, found))))
    went_back = any(first_bad is None or _start(each) <= first_bad for each in later)
    return went_back and any(_last_step(each) >= last for each in later)


def examine_folder(root: Path, given: Given) -> Findings:
    found: dict[str, Findings] = {}
    unread, misnamed = [], []
    for paths in files_of(root):
        name = str(paths[0].relative_to(root))
        name += f" and {len(paths) - 1} more" if paths[1:] else ""
        try:
            found[name] = examine(_opened(paths), given)
        except NoSuchNameError as error:
            misnamed.append(f"{name}: {error}")
        except NoRecordError:
            continue
        except (LogError, OSError) as error:
            unread.append(f"{name} was not read: {error}")
    if not found:
        causes = " ".join([*unread, *misnamed[:3]])
        raise LogError(causes or f"this folder holds no training log. {WHAT_TO_PASS}")
    found = {name: each for name, each in found.items() if not each.is_guess} or found
    furthest = max(map(_last_step, found.values()))

    def order(name: str) -> tuple[bool, int, bool, int]:
        each = found[name]
        # A checkpoint is older than the other logs, which show what came of its last steps.
        is_stale = _CHECKPOINT.search(name) is not None and _last_step(each) < furthest
        is_void = not each.series or (each.is_glimpse and each.diagnosis.verdict == "unclear")
        is_moot = is_stale or is_void or _is_superseded(name, found)
        return is_moot, precedence(each.diagnosis), each.has_counted_steps, -each.record_count

    name = min(found, key=order)
    notes = [f"The verdict and the lines are from {name}.", *unread]
    for newest in _later_attempts(name, found)[-1:]:
        notes.append(f"A later attempt, {newest}, is {found[newest].diagnosis.verdict} by itself.")
    runs = [
        dataclasses.replace(run, name=file if len(each.runs) == 1 else f"{file}: {run.name}")
        for file, each in found.items()
        for run in each.runs
    ]
    counts = zip(*(dataclasses.astuple(each.loss_lines) for each in found.values()), strict=True)
    return dataclasses.replace(
        found[name],
        trainers=list(dict.fromkeys(t for each in found.values() for t in each.trainers)),
        notes=[*notes, *found[name].notes],
        runs=runs,
        loss_lines=LossLines(*map(sum, counts)),
    )
