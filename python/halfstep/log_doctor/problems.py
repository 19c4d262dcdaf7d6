"""What goes wrong while a log is read, and the limits that keep reading bounded."""

from collections.abc import Iterable
from dataclasses import dataclass

from halfstep.log_doctor.remarks import Alarms
from halfstep.log_doctor.silence import Silence

MAX_LINE = 1 << 20  # characters
MAX_JSON_DEPTH = 100
MAX_POINTS = 10_000  # of a series; the verdict uses every record
MAX_RUNS = 200  # side by side in one table
MAX_NOTES = 20
_MAX_NAMES = 5000

WHAT_TO_PASS = (
    "Pass the run's console log, its folder, its trainer_state.json, a TensorBoard event file, or "
    "its metrics as CSV or JSON."
)


class LogError(Exception):
    """The log cannot be judged. The message says why, and what to do."""


class NoRecordError(LogError):
    """The file is not a training log."""


class NoSuchNameError(NoRecordError):
    """The file lacks a metric that the user named."""


@dataclass
class LossLines:
    """What became of the lines that show a loss."""

    used: int = 0
    validation: int = 0
    repeated: int = 0  # by another rank, or by a bar that is redrawn
    other: int = 0  # a setting, or the summary of a whole run
    not_understood: int = 0

    @property
    def passed_over(self) -> int:
        return self.validation + self.repeated + self.other + self.not_understood


class Notes:
    """What the user should know beside the verdict, once for each topic."""

    def __init__(self) -> None:
        self.loss_lines = LossLines()
        self.roles_found: set[str] = set()  # whose given name has been seen
        self.names: set[str] = set()  # to suggest, if a given one is not found
        self.lines_of_values = 0  # that come before any loss
        self.damage = ""  # that left the end of the log unread
        self.unread_skips = 0  # lines that speak of skips, and gave none
        self.last_unread_skip = 0  # its line
        self.event_rows = 0  # which are numbered on through the files of one log
        self.has_last_state_only = False  # of a bar that is not redrawn in a file
        self.alarms = Alarms()
        self.silence = Silence()
        self._by_topic: dict[str, str] = {}

    def add(self, text: str, topic: str | None = None) -> None:
        if len(self._by_topic) < MAX_NOTES:
            self._by_topic.setdefault(topic or text, text)

    def see_names(self, names: Iterable[str]) -> None:
        if len(self.names) < _MAX_NAMES:
            self.names.update(name[:100] for name in names)

    def not_understood(self, line: int, text: str) -> None:
        self.loss_lines.not_understood += 1
        self.add(f"Line {line} is the first that was not understood: {text[:120]}", "unread")

    def all(self) -> list[str]:
        return list(self._by_topic.values())
