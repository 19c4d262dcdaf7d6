"""What the doctor found in a log."""

from dataclasses import dataclass

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.problems import LossLines
from halfstep.log_doctor.record import Record

_WORST_FIRST = ("diverged", "collapse", "nan-loss", "low-scale", "skipping", "unclear", "healthy")


def precedence(diagnosis: Diagnosis) -> int:
    """The lowest wins."""
    return _WORST_FIRST.index(diagnosis.verdict)


@dataclass(frozen=True)
class RunVerdict:
    name: str
    diagnosis: Diagnosis
    record_count: int


@dataclass(frozen=True)
class Findings:
    """All but `runs` and `loss_lines` are about the run that the verdict is on."""

    format: str
    trainers: list[str]
    diagnosis: Diagnosis
    quotes: list[Record]
    notes: list[str]
    series: list[Record]
    record_count: int
    runs: list[RunVerdict]
    loss_lines: LossLines
    is_guess: bool = False  # nothing in it is named as a loss, so it may be no training log
    is_glimpse: bool = False  # it shows only how the run ended
    has_counted_steps: bool = False  # which are not the run's own
