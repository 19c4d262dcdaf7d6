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
_OPTIMIZER = re.compile(rf"\[optimizer ({COUNT})\] halfstep:")
_MAX_TRACKS = 16


@dataclass(eq=False)
class Track:
    """One optimizer's lines."""

    optimizer: int
    step: int = 0
    records: list[Record] = field(default_factory=list)  # until they are taken


def _collapse(match: re.Match[str], tag: int, track: Track) -> Record:
    """Skips during calibration, and the last one, may have had no line of their own."""
    last = int(match[1])
    unseen, track.step = min(int(match[2] or 0), last - track.step), last
    return (tag, last, None, None, None, None, unseen, unseen, True) if unseen > 0 else stop(tag)


class Halfstep(LineReader):
    """Returns the first optimizer's records, and leaves those of the others in `aside`."""

    trainer = format = "halfstep"
    hints = ("halfstep: step=",)

    def __init__(self, notes: Notes) -> None:
        super().__init__(notes)
        self.first: Track | None = None
        self.aside: list[Track] = []
        self._tracks: dict[int, Track] = {}  # the longest silent first
        self._latest = Track(-1)

    def _turn_to(self, optimizer: int) -> Track:
        track = self._tracks.pop(optimizer, None)
        if track is None and len(self._tracks) == _MAX_TRACKS:
            # As in a sweep. The newcomer then reads as a restart of one that has ended.
            track = self._tracks.pop(next(iter(self._tracks)))
            track.optimizer = optimizer
        elif track is None:
            track = Track(optimizer)
            self.aside += [track] if self.first else []
            self.first = self.first or track
        self._tracks[optimizer] = self._latest = track
        return track

    def read_line(self, line: str, tag: int) -> list[Record]:
        match = (stepped := _STEP.search(line)) or _COLLAPSE.search(line)
        if match is None:
            return []
        named = "]" in line and _OPTIMIZER.search(line)
        optimizer, track = int(named[1]) if named else 1, self._latest
        if track.optimizer != optimizer:
            track = self._turn_to(optimizer)
        if stepped:
            step, skipped, norm, scale, size, loss = stepped.groups()
            track.step = int(step)
            if skipped == "0" and norm == "nan":  # the step ran without a scan
                norm = None
            record: Record = (
                tag,
                track.step,
                float(loss) if loss else None,
                float(norm) if norm else None,
                float(scale) if scale else None,
                float(size) if size else None,
                1 if skipped == "1" else 0,
                1,
                False,
            )
        else:
            record = _collapse(match, tag, track)
        if track is self.first:
            return [record]
        track.records.append(record)
        return []
