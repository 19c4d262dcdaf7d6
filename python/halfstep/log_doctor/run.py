"""The records of one run, on their way into the C library's history."""

from collections import deque

from halfstep.core.history import Diagnosis, History, fields_of
from halfstep.log_doctor.excuses import judged_with_excuses
from halfstep.log_doctor.problems import MAX_POINTS
from halfstep.log_doctor.record import Record


def _in_order(*records: Record) -> list[Record]:
    return [record for _, record in sorted({record.tag: record for record in records}.items())]


class _Sample:
    """Every record, or every 2nd, 4th, ... once there are too many."""

    def __init__(self, limit: int) -> None:
        self.records: list[Record] = []
        self.stride = 1
        self._limit = limit
        self._seen = 0

    def add(self, record: Record) -> None:
        if self._seen % self.stride == 0:
            self.records.append(record)
            if len(self.records) > self._limit:
                del self.records[1::2]
                self.stride *= 2
        self._seen += 1


class Run:
    """The records between two restarts, with those that the restart kept."""

    def __init__(self, is_gan: bool = False) -> None:
        self.is_gan = is_gan
        self.count = self.losses = 0
        self.has_measures = self.has_steps = self.stopped = False
        # Of its own lines: not those that it inherited, nor other lines' messages.
        self.first_line = self.last_line = 0
        self.first_step = self.last_step = -1
        self.interval = 0
        self.latest: Record | None = None  # kept from the history, as a later line may add to it
        self._history = History()
        self._all, self._skips = _Sample(MAX_POINTS), _Sample(MAX_POINTS // 10)
        self._citable: dict[int, Record] = {}
        self._last: deque[Record] = deque(maxlen=256)
        self._verdict: tuple[Diagnosis, tuple[int, ...]] | None = None

    @property
    def thinned(self) -> bool:
        return self._all.stride > 1

    @property
    def is_resumed(self) -> bool:
        return self.first_step > max(1, self.interval)

    def add(self, record: Record) -> None:
        self.close()
        self.latest = record

    def note_own(self, line: int, step: int) -> None:
        if self.first_step < 0:
            self.first_line, self.first_step = line, step
        self.interval = self.interval or step - self.first_step
        self.last_line, self.last_step = line, step

    def close(self) -> None:
        record, self.latest = self.latest, None
        if record is None:
            return
        *values, gave_up, span, tag = fields_of(record)
        self._history.add(*values, gave_up=gave_up, span=span, tag=tag)
        self._verdict = None
        self.count += 1
        self.losses += record.loss is not None
        self.has_measures |= record.loss is not None or record.grad_norm is not None
        self.has_steps |= record.step is not None
        self.stopped = record.gave_up
        self._all.add(record)
        if record.skipped:
            self._skips.add(record)
        self._last.append(record)
        self._citable[record.tag] = record
        if len(self._citable) > 256:
            self._citable = {tag: self._citable[tag] for tag in self._known(self._history.tags())}

    def _known(self, tags: tuple[int, ...]) -> list[int]:
        return [tag for tag in tags if tag in self._citable]

    def _judged(self) -> tuple[Diagnosis, tuple[int, ...]]:
        self.close()
        if self._verdict is None:
            judge = self._history.diagnose_ended
            self._verdict = judged_with_excuses(self.series(), judge, self.is_gan)
        return self._verdict

    def diagnose(self) -> Diagnosis:
        return self._judged()[0]

    def cited(self) -> list[Record]:
        tags = self._judged()[1]
        return _in_order(*(record for record in self.series() if record.tag in tags))

    def step_near(self, cited: Record) -> int | None:
        """Where a log has no steps of its own, a progress bar may show that of a skip."""
        later = (record for record in self.series() if record.tag >= cited.tag)
        steps = (r.nearby_step - n for n, r in enumerate(later) if r.nearby_step is not None)
        return next((max(step, 0) for step in steps), None)

    def series(self) -> list[Record]:
        if not self.thinned:
            return self._all.records
        telling = (self._citable[tag] for tag in self._known(self._history.tags()))
        return _in_order(*self._all.records, *self._skips.records, *telling, *self._last)

    def resumed_at(self, step: int) -> "Run":
        """A run with this one's records from before the step."""
        self.close()
        run = Run(self.is_gan)
        records = [] if self.thinned else self._all.records
        kept = [i for i, each in enumerate(records) if each.step is not None and each.step < step]
        for record in records[: kept[-1] + 1] if kept else []:
            run.add(record)
        run.close()
        return run
