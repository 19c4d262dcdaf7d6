"""Reads a log, has each of its runs judged, and chooses the one that the answer is about."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable
from typing import BinaryIO

from halfstep.log_doctor import doubts, source
from halfstep.log_doctor.entry import Entry
from halfstep.log_doctor.findings import Findings, RunVerdict, precedence
from halfstep.log_doctor.problems import MAX_POINTS, NoRecordError, NoSuchNameError, Notes
from halfstep.log_doctor.readers.layout import Given
from halfstep.log_doctor.tracks import Judged, Tracks
from halfstep.log_doctor.trainers import ANY

_NO_RECORD = (
    "it holds no training record: no step with a training loss, a gradient norm or a loss scale, "
    "and no overflow message. If the loss has an unusual name, pass --loss NAME."
)
_UNNAMED = ("position", "nearby")  # counters that any line of numbers may seem to have


def _is_training(each: Judged) -> bool:
    """One finite loss with no counter is a setting or a final result."""
    first = each.track.first
    is_lone = first.series and first.step is None and first.epoch is None and each.track.lines < 2
    return not is_lone or first.trainer.name != "" or each.diagnosis.verdict != "healthy"


def _main_tracks(judged: list[Judged]) -> dict[str, Judged]:
    """For each named run, the last attempt of its fullest kind of line."""

    def fullness(each: Judged) -> tuple[bool, int, bool, int, int]:
        track, run = each.track, each.run
        return bool(track.first.series), track.lines, run.has_steps, -track.first.tag, each.number

    return {each.track.first.run: each for each in sorted(judged, key=fullness)}


def _is_outlived(each: Judged, main: Judged, tracks: Tracks) -> bool:
    """Whether the main lines cover the same training, and show what came of it."""
    first, run = each.track.first, each.run
    if _is_apart(each, main, tracks):
        return False
    if not first.series and first.step is None:  # messages alone, which the main lines heard too
        return True
    if first.series and all(record.loss == 0 for record in run.series()):  # a term that is off
        return True
    if first.cut_off and each.diagnosis.verdict == "unclear":  # half a line, of another shape
        return True
    later = sum(
        record.line > run.last_line for record in main.run.series() if record.loss is not None
    )
    overlaps = main.track.first.line <= run.last_line or not first.series
    is_other_loss = first.series not in ("", main.track.first.series) and run.losses >= 3
    if is_other_loss and each.diagnosis.verdict != "unclear":
        return False
    return later >= 3 and overlaps and not run.stopped


def _kind(each: Judged) -> tuple[object, ...]:
    first = each.track.first
    return first.run, first.trainer, first.counter, first.series, first.is_summary


def _is_superseded(each: Judged, judged: list[Judged]) -> bool:
    """Whether training was taken up again, from a checkpoint, and got past this point."""
    alike = [other.run for other in judged if _kind(other) == _kind(each)]
    # One that starts where the log does may be another run, pasted for comparison.
    later = [
        run
        for run in alike
        if run.first_line > each.run.last_line > 0 and run.first_step != alike[0].first_step
    ]
    if each.diagnosis.verdict == "unclear" and each.run is not each.track.run:
        return True
    return any(run.is_resumed and run.last_step >= each.run.last_step for run in later)


def _name(each: Judged, main: Judged, tracks: Tracks) -> str:
    track = each.track
    name = track.name
    if not name and track.first.skipped_so_far is not None and tracks.engines > 1:
        name = "engine 1"
    elif not name and track is not main.track:
        name = track.first.series or track.first.trainer.format
    if track.restarts:
        return f"{name} run {each.number}, from line {each.run.first_line}".strip()
    return name or track.first.series or "the run"


def _is_apart(each: Judged, main: Judged, tracks: Tracks) -> bool:
    """Whether it is a run or an engine of its own, and not another view of the main one."""
    track = each.track
    is_engine = track.first.skipped_so_far is not None and tracks.engines > 1
    is_heard = track.first.engine == tracks.first_engine and main.track.first.series
    is_named = track.name != track.first.run and not (track.first.engine and is_heard)
    return track is main.track or is_engine or is_named


def _first_bad_step(view: Judged, main: Judged) -> int | None:
    """Of a failure that other lines show, where the main ones tell its start better."""
    own, mains = view.diagnosis.first_bad_step, main.diagnosis.first_bad_step
    if own is None or main.track.has_counted_steps:
        return own
    if view.track.has_counted_steps or view.track.first.counter == "nearby":
        line = next((each.line for each in view.run.series() if each.step == own), 0)
        earlier = (each.step for each in main.run.series() if each.line <= line)
        return max(filter(None, earlier), default=own)
    counts_alike = view.track.first.counter == main.track.first.counter == "step"
    return min(own, mains) if counts_alike and mains is not None else own


def _add_notes(notes: Notes, chosen: Judged, listed: list[Judged], tracks: Tracks) -> None:
    run, track = chosen.run, chosen.track
    if len(listed) > 1:
        failed = chosen.diagnosis.verdict != "healthy"
        about = "The verdict is on the worst." if failed else "None failed for good."
        more = f" {tracks.dropped:,} earlier ones are not listed." if tracks.dropped else ""
        notes.add(f"This log holds several runs or engines, and each was judged. {about}{more}")
    if not run.has_steps:
        notes.add("The log has no steps, so overflows far apart can look like ones in a row.")
    if not run.has_measures:
        notes.add("The log has no loss and no gradient norm, so a divergence would not show.")
    elif run.count < 5:
        notes.add(f"The verdict rests on only {run.count} of the log's lines.")
    if track.has_counted_steps:
        notes.add("Some lines have no step in or near them, so their steps are only counted.")
    elif track.first.counter == "epoch":
        notes.add("The steps are epochs.")
    if track.first.trainer.logs_epoch_means:
        notes.add(
            "This fairseq logs loss and gnorm as means over the epoch so far. The series has them "
            "for each interval, worked out from those means."
        )
    if run.thinned:
        notes.add(f"The series is thinned to about {MAX_POINTS:,} points; the verdict uses all.")


def _format(tracks: Tracks, main: Judged) -> str:
    """Each trainer's once, in its most specific form."""
    formats: dict[str, str] = {}
    for trainer in (main.track.first.trainer, *tracks.trainers):
        if trainer is not ANY and formats.get(trainer.name, trainer.name) == trainer.name:
            formats[trainer.name] = trainer.format
    return "+".join(dict.fromkeys(formats.values())) or ANY.format


def _check_given(given: Given, notes: Notes) -> None:
    for role in given.keys() - notes.roles_found:
        name, option = given[role], f"--{role.replace('_', '-')}"
        alike = difflib.get_close_matches(name, notes.names - {name}, n=5, cutoff=0.5)
        hint = f" The nearest names in it are: {', '.join(alike)}." if alike else ""
        raise NoSuchNameError(f"it has no metric named {name!r}. Check {option}.{hint}")


def examine(
    files: Iterable[BinaryIO],
    given: Given | None = None,
    on_progress: Callable[[], object] = lambda: None,
) -> Findings:
    """Reads the parts of one log. `given` maps roles, such as "loss", to the log's names."""
    given = given or {}
    notes = Notes()
    named, guessed = Tracks(notes), Tracks(Notes())

    def take(entries: list[Entry]) -> None:
        (guessed if entries[0].is_guess else named).add(entries)

    problems = [source.read(file, given, notes, take, on_progress) for file in files]
    everything = named.finish()
    judged = [each for each in everything if _is_training(each)]
    lines = notes.loss_lines
    strays = sum(each.track.lines for each in everything if not _is_training(each))
    lines.used, lines.other = max(0, lines.used - strays), lines.other + strays
    _check_given(given, notes)

    shows_nothing = all(not e.run.losses and e.diagnosis.verdict == "healthy" for e in judged)
    guesses = guessed.finish() if shows_nothing and not any(problems) else []
    guess = max(guesses, key=lambda each: (each.run.count, each.number), default=None)
    if guess and guess.run.count >= (2 if guess.track.first.counter in _UNNAMED else 1):
        guess.diagnosis = doubts.of_guess(guess)
        lines.used, lines.not_understood = guess.run.count, 0
        names = guess.track.first.label
        notes.add(f"No name means a loss, so this was taken for it: {names}. See --loss.")
        return dataclasses.replace(_findings([guess], guessed, notes), is_guess=True)
    if judged:
        return _findings(judged, named, notes)
    doubt = notes.alarms.doubt()
    if not doubt and (notes.lines_of_values < 2 or any(problems)):
        raise NoRecordError(" ".join([next(filter(None, problems), _NO_RECORD), *notes.all()]))
    seen = f"{notes.lines_of_values:,} lines show values, but none is named as a training loss."
    diagnosis = doubt or dataclasses.replace(doubts.NOT_UNDERSTOOD, evidence=seen)
    return Findings(ANY.format, [], diagnosis, [], notes.all(), [], 0, [], lines, not doubt)


def _findings(judged: list[Judged], tracks: Tracks, notes: Notes) -> Findings:
    lines = notes.loss_lines
    mains = _main_tracks(judged)

    def main_of(each: Judged) -> Judged:
        return mains[each.track.first.run]

    for main in mains.values():
        doubt = doubts.of_later_run(main, judged) or doubts.of_series(main)
        main.diagnosis = doubt or main.diagnosis
    current = [each for each in judged if not _is_outlived(each, main_of(each), tracks)]
    failed = [
        each
        for each in current
        if each.diagnosis.verdict != "healthy" and not _is_superseded(each, judged)
    ]

    def order(each: Judged) -> tuple[int, bool, bool, int]:
        first_cited = min((record.tag for record in each.run.cited()), default=0)
        is_view = not _is_apart(each, main_of(each), tracks)
        return precedence(each.diagnosis), each.track.has_counted_steps, is_view, first_cited

    chosen = min(failed, key=order, default=mains[judged[0].track.first.run])
    if not _is_apart(chosen, main_of(chosen), tracks):
        step = _first_bad_step(chosen, main_of(chosen))
        chosen.diagnosis = dataclasses.replace(chosen.diagnosis, first_bad_step=step)
    listed = [each for each in judged if each is chosen or _is_apart(each, main_of(each), tracks)]
    listed.sort(key=lambda each: (each.run.first_line, each.track.first.tag))
    _add_notes(notes, chosen, listed, tracks)
    return Findings(
        format=_format(tracks, main_of(chosen)),
        trainers=list(dict.fromkeys(trainer.name for trainer in tracks.trainers if trainer.name)),
        diagnosis=doubts.of_whole_log(chosen, judged, notes),
        quotes=chosen.run.cited(),
        notes=notes.all(),
        series=chosen.run.series(),
        record_count=chosen.run.count,
        runs=[
            RunVerdict(_name(each, main_of(each), tracks), each.diagnosis, each.run.count)
            for each in listed
        ],
        loss_lines=lines,
        is_glimpse=doubts.is_glimpse(chosen, notes),
        has_counted_steps=chosen.track.has_counted_steps,
    )
