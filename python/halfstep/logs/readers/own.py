"""halfstep's own log lines."""

import re
from dataclasses import dataclass, field

from halfstep.history import Record
from halfstep.logs.problems import Notes
from halfstep.logs.readers.base import LineReader
from halfstep.logs.records import COUNT, NUMBER, stop

_STEP = re.compile(
    rf"halfstep: step=({COUNT}) skipped=([01])(?: grad_norm=({NUMBER}))?"
    rf"(?: loss_scale=({NUMBER}))?(?: sample_size=({NUMBER}))?(?: loss=({NUMBER}))?"
)
_COLLAPSE = re.compile(rf"halfstep: step=({COUNT}) collapsed(?: after ({COUNT}) skipped|:)")
_SIGNATURE = re.compile(rf"\[optimizer ({COUNT})\] halfstep:")
_MAX_TRACKS = 16


def _step(match: re.Match[str], tag: int) -> Record:
    step, skipped, norm, scale, size, loss = match.groups()
    if skipped == "0" and norm == "nan":  # the step ran without a scan
        norm = None
    return (
        tag,
        int(step),
        float(loss) if loss else None,
        float(norm) if norm else None,
        float(scale) if scale else None,
        float(size) if size else None,
        1 if skipped == "1" else 0,
        1,
        False,
    )


def _collapse(match: re.Match[str], tag: int, last_seen: int) -> Record:
    """Skips during calibration, and the last one, may have had no line of their own."""
    last = int(match[1])
    unseen = min(int(match[2] or 0), last - last_seen)
    return (tag, last, None, None, None, None, unseen, unseen, True) if unseen > 0 else stop(tag)


@dataclass(eq=False)
class Track:
    """One optimizer's lines."""

    optimizer: int
    step: int = 0
    records: list[Record] = field(default_factory=list)  # of the latest block


class Halfstep(LineReader):
    """Returns the first optimizer's records, and leaves those of the others in `aside`."""

    trainer = format = "halfstep"
    hints = ("halfstep: step=",)

    def __init__(self, notes: Notes) -> None:
        super().__init__(notes)
        self.first: Track | None = None
        self.aside: list[Track] = []
        self._tracks: dict[int, Track] = {}  # the longest silent first

    def _track(self, line: str) -> Track:
        signature = _SIGNATURE.search(line) if "[optimizer" in line else None
        optimizer = int(signature[1]) if signature else 1
        track = self._tracks.pop(optimizer, None)
        if track is None and len(self._tracks) == _MAX_TRACKS:
            # As in a sweep. The newcomer then reads as a restart of one that has ended.
            track = self._tracks.pop(next(iter(self._tracks)))
            track.optimizer = optimizer
        elif track is None:
            track = Track(optimizer)
            self.aside += [track] if self.first else []
            self.first = self.first or track
        self._tracks[optimizer] = track
        return track

    def read_line(self, line: str, tag: int) -> list[Record]:
        match = _STEP.search(line) or _COLLAPSE.search(line)
        if match is None:
            return []
        track = self._track(line)
        record = _step(match, tag) if match.re is _STEP else _collapse(match, tag, track.step)
        track.step = int(match[1])
        if track is self.first:
            return [record]
        track.records.append(record)
        return []
