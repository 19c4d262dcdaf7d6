"""Sorts a log's entries into tracks, so that one kind of line, run or engine hides no other."""

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.echoes import OneRank
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.problems import MAX_RUNS, LogError, Notes
from halfstep.log_doctor.remarks import WORDS
from halfstep.log_doctor.run import Run
from halfstep.log_doctor.track import Track
from halfstep.log_doctor.trainers import ANY, Trainer

_MAX_TRACKS = 64  # of one run; beyond it the shortest is judged early, and makes room
_MAX_KEPT = 50  # runs that have ended before the log does


@dataclass(eq=False)
class Judged:
    track: Track
    run: Run
    number: int  # among the track's runs, from 1
    diagnosis: Diagnosis


class _Group:
    """The tracks of one named run, or of a log that names none."""

    def __init__(self) -> None:
        self.tracks: dict[Hashable, Track] = {}
        self.unheard: deque[Entry] = deque(maxlen=1024)  # for a track that has yet to begin


class Tracks:
    def __init__(self, notes: Notes) -> None:
        self.judged: list[Judged] = []
        self.dropped = 0  # judged, but not kept
        self.trainers: dict[Trainer, None] = {}
        self.engines = 1  # of DeepSpeed
        self.first_engine = ""  # the optimizer whose skips belong with the log's losses
        self._notes = notes
        self._tags = itertools.count(1)
        self._groups: dict[str, _Group] = defaultdict(_Group)
        self._ranks: dict[Hashable, OneRank] = defaultdict(OneRank)
        self._turns: list[Entry] = []  # DeepSpeed's counters at the latest step
        self._unowned: deque[Entry] = deque(maxlen=1024)
        self._finishing = False

    def add(self, entries: list[Entry]) -> None:
        """Takes the entries of one line."""
        is_new = has_loss = False
        for entry in entries:
            entry.tag = next(self._tags)
            shows_loss = entry.loss is not None and not entry.stopped
            is_new |= self._add(entry) and shows_loss
            has_loss |= shows_loss
            self._notes.alarms.see_terms(entry)
        if is_new:  # a bar that is redrawn after a crash shows no recovery
            self._notes.alarms.answer(WORDS)
        self._notes.loss_lines.used += is_new
        self._notes.loss_lines.repeated += has_loss and not is_new

    def _add(self, entry: Entry) -> bool:
        if entry.rank and not entry.stopped:  # any rank may be the one that fails
            if len(self._ranks) > 4096:
                self._ranks.clear()
            if not self._ranks[entry.trainer, entry.series].accepts(entry.rank, entry.line):
                return False
        self.trainers[entry.trainer] = None
        group = self._groups[entry.run]
        if len(self._groups) > MAX_RUNS + 1:
            raise LogError(f"it has more than the limit of {MAX_RUNS} runs. Export fewer.")
        if entry.series:
            is_new = self._track_of(group, entry).add(entry)
            group.unheard.clear()
            return is_new
        if entry.trainer.name == "deepspeed" and not self._find_engine(entry):
            return False
        return self._add_lossless(group, entry)

    def _find_engine(self, entry: Entry) -> bool:
        """DeepSpeed's engines do not name themselves, but each prints its own count of skips."""
        if entry.skipped_so_far is None:
            if self.engines > 1 and entry.skipped and entry.step is None:
                self._unowned.append(entry)  # until the counters say whose it was
                return False
            return True
        if self._turns and self._turns[0].step != entry.step:
            self._turns.clear()
        told = [(turn.skipped_so_far, turn.lr) for turn in self._turns]
        is_copy = (entry.skipped_so_far, entry.lr) in told and len(told) >= self.engines
        if is_copy or not entry.step or len(told) >= _MAX_TRACKS:
            return False
        self._turns.append(entry)
        self._unowned.clear()
        self.engines = max(self.engines, len(self._turns))
        entry.engine = f"engine {len(self._turns)}" if told else ""
        return True

    def _add_lossless(self, group: _Group, entry: Entry) -> bool:
        """It is judged among its own kind, and is also heard by the other tracks of its engine."""
        if entry.engine.startswith("optimizer"):
            self.first_engine = self.first_engine or entry.engine
        own, is_new = None, True
        told = (entry.grad_norm, entry.loss_scale, entry.skipped, entry.skipped_so_far)
        if entry.step is None:
            if entry.skipped or entry.stopped:
                self._track_of(group, entry)
        elif entry.stopped or told.count(None) < len(told):
            own = self._track_of(group, entry)
            is_new = own.add(entry)
        if not is_new:
            return False
        engines = ("", self.first_engine) if entry.engine in ("", self.first_engine) else ()
        for track in group.tracks.values():
            listens = entry.step is None or track.first.series or entry.stopped
            if listens and track is not own and track.first.engine in (engines or (entry.engine,)):
                track.hear(entry)
        if engines:
            group.unheard.append(entry)
        return True

    def _track_of(self, group: _Group, entry: Entry) -> Track:
        is_message = not entry.series and entry.step is None
        source = entry.trainer if entry.series else entry.trainer.name
        kind = (source, entry.counter, entry.series)
        # A line may gain a validation loss and stay the same line, as Lightning's bar does.
        plain = group.tracks.get((entry.engine, (*kind, False)))
        is_summary = entry.is_summary and not (plain and plain.label == entry.label)
        key: Hashable = (entry.engine, None if is_message else (*kind, is_summary))
        track = group.tracks.get(key)
        if track and _is_other_loop(track, entry):
            key = (key, entry.total)
            track = group.tracks.get(key)
        name = ""
        # Two loops may print alike, but for a word: "[actor] step 5", "[critic] step 5".
        is_print = entry.trainer is ANY and not entry.in_bar
        differs = track is not None and is_print and entry.label != track.label
        if track and differs and ((key, entry.label) in group.tracks or _collides(track, entry)):
            name = " ".join(word for word in entry.label.split() if word not in track.label.split())
            key = (key, entry.label)
            track = group.tracks.get(key)
        if track is None:
            if len(group.tracks) >= _MAX_TRACKS:
                shortest = min(group.tracks, key=lambda k: group.tracks[k].run.count)
                group.tracks.pop(shortest).finish()
            shares = entry.engine in ("", self.first_engine) and not is_message
            heard = [e for e in group.unheard if shares and (entry.series or e.step is None)]
            track = group.tracks[key] = Track(entry, heard, self._judge)
            track.name = track.name or name
        return track

    def _judge(self, track: Track, run: Run) -> None:
        diagnosis = run.diagnose()
        if not run.has_steps:
            cited = run.cited() if diagnosis.verdict != "healthy" else []
            step = run.step_near(cited[0]) if cited else None
            diagnosis = dataclasses.replace(diagnosis, first_bad_step=step)
        if run.count:
            number = track.restarts + (run is track.run)
            self.judged.append(Judged(track, run, number, diagnosis))
        if len(self.judged) > _MAX_KEPT and not self._finishing:
            passed = (
                each for each in self.judged if each.diagnosis.verdict in ("healthy", "unclear")
            )
            self.judged.remove(next(passed, self.judged[0]))
            self.dropped += 1

    def finish(self) -> list[Judged]:
        self._finishing = True
        for entry in self._unowned:
            self._add_lossless(self._groups[entry.run], entry)
        for group in self._groups.values():
            for track in group.tracks.values():
                track.finish()
        return self.judged


def _is_other_loop(track: Track, entry: Entry) -> bool:
    """Validation may print just as training does, but over another number of batches. Training's
    own number may change too, a little or with a new epoch."""
    total = track.count.total
    is_in_epoch = entry.counter in ("position", "batch") or entry.epoch is not None
    if not (is_in_epoch and total and entry.total):
        return False
    is_new_epoch = entry.epoch is not None and int(entry.epoch) != track.count.epoch
    return not is_new_epoch and not 0.8 < entry.total / total < 1.25


def _collides(track: Track, entry: Entry) -> bool:
    shown, latest = track.count.shown, track.run.latest
    same_epoch = None in (entry.lap, track.count.epoch) or entry.lap == track.count.epoch
    is_copy = latest is not None and latest.loss == entry.loss and entry.step == shown
    return entry.step is not None and entry.step <= (shown or -1) and same_epoch and not is_copy
