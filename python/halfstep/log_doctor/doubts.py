"""What the reading of a log leaves in doubt, whatever the C rules make of its records."""

import dataclasses
import math
from itertools import pairwise

from halfstep.core.history import Diagnosis
from halfstep.log_doctor.problems import Notes
from halfstep.log_doctor.stall import doubt_of_flags, doubt_of_learning, doubt_of_updates
from halfstep.log_doctor.tracks import Judged

_NOT_FALLING = "The values beside its counter are finite, but are not seen to fall as a loss does."
NOT_UNDERSTOOD = Diagnosis(
    "unclear",
    None,
    "Much of it was not understood.",
    "Name the loss with --loss NAME and the step with --step NAME, or pass the run's metrics file.",
)
_LATER_RUN = "If both train one model, start the later one again with a tenth of its learning rate."
_COUNT_SKIPS = "Log the number of skipped steps so far beside the loss, as in skipped_steps=12."
_LAST_STATE = Diagnosis(
    "unclear",
    None,
    "Lightning's Rich bar leaves only its last state in a file.",
    "Pass the run's folder or its metrics.csv, or train with callbacks=[TQDMProgressBar()].",
)


def _of_last_line(main: Judged, judged: list[Judged]) -> Diagnosis | None:
    """A log may end in a line that has a shape of its own, such as an unfinished one."""
    usual = [abs(record.loss) for record in main.run.series()[-5:] if record.loss]
    for each in judged:
        first, is_last = each.track.first, each.run.first_line > main.run.last_line
        is_unfinished = first.in_bar or main.track.first.label.startswith(f"{first.label} ")
        is_alike = first.series == main.track.first.series and first.counter != "epoch"  # no sum
        has_leapt = usual and (first.loss or 0) > 10 * max(usual)
        if is_last and (is_unfinished or is_alike) and has_leapt:
            evidence = f"Line {first.line} shows a loss of {first.loss:.3g}, after {usual[-1]:.3g}."
            return Diagnosis("unclear", None, evidence, "Judge a longer stretch of the run.")
    return None


def of_series(each: Judged) -> Diagnosis | None:
    """The loss of a healthy run falls, unless it is a GAN's."""
    if each.diagnosis.verdict != "healthy" or each.run.is_gan:
        return None
    has_steps = each.track.counts_steps
    series = each.run.series()
    doubt = doubt_of_updates(series) if has_steps else None
    doubt = doubt or doubt_of_flags(series, each.track.corrections.skips.in_doubt_from)
    return doubt or doubt_of_learning(series, has_steps)


def of_later_run(each: Judged, judged: list[Judged]) -> Diagnosis | None:
    """A second stage counts from the start again, so a blow-up at its first step shows no rise. The
    first stage began with the loss of an untrained model."""
    earliest = next(other for other in judged if other.track is each.track)
    if earliest is each or each.diagnosis.verdict != "healthy":
        return None
    before, after = (
        [record.loss for record in one.run.series() if record.loss and math.isfinite(record.loss)]
        for one in (earliest, each)
    )
    highest = max(before, default=0.0)
    if not after or not min(after[-3:]) > 3 * highest > 0 or after[0] < 10 * highest:
        return None
    evidence = (
        f"From line {each.run.first_line} the loss starts again at {after[0]:.3g}, and ends at "
        f"{after[-1]:.3g}. The log's first run was never above {highest:.3g}."
    )
    return Diagnosis("unclear", each.run.first_step, evidence, _LATER_RUN)


def _is_count(each: Judged) -> bool:
    """A "loss" of whole numbers that go up steadily is a step that was taken for it."""
    losses = [record.loss for record in each.run.series()[:50] if record.loss is not None]
    strides = [b - a for a, b in pairwise(losses[1:])]
    is_whole = len(losses) > 4 and not any(loss % 1 for loss in losses[1:])
    return is_whole and 0 < max(strides) < 4 * min(strides)


def of_guess(guess: Judged) -> Diagnosis:
    """Values that never fall may be a clock, and those that rise a little, a score."""
    losses = [record.loss for record in guess.run.series() if record.loss is not None]
    diagnosis = guess.diagnosis
    is_clock = losses == sorted(losses)
    rose_at = diagnosis.first_bad_step or 0
    earlier = (abs(r.loss) for r in guess.run.series() if r.loss and (r.step or 0) < rose_at)
    before = [abs(losses[0]), *earlier][-1]
    is_shown = {
        "healthy": len(losses) >= 3 and losses[-1] < losses[0],
        "diverged": max(map(abs, losses)) > (1e6 if is_clock else 10) * before,
    }
    if is_shown.get(diagnosis.verdict, True):
        return diagnosis
    evidence = _NOT_FALLING if diagnosis.verdict == "healthy" else diagnosis.evidence
    return Diagnosis("unclear", diagnosis.first_bad_step, evidence, NOT_UNDERSTOOD.advice)


def is_glimpse(chosen: Judged, notes: Notes) -> bool:
    return notes.has_last_state_only and chosen.run.losses < 3


def _may_be_skipping(chosen: Judged, notes: Notes) -> bool:
    """Whether the lines that hint at skips are many, and go on into the run's last quarter."""
    run = chosen.run
    steps = run.last_step - run.first_step if chosen.track.counts_steps else math.inf
    are_many = notes.unread_skips >= max(5, min(0.5 * notes.loss_lines.used, 0.1 * steps))
    return are_many and 4 * notes.last_unread_skip >= run.first_line + 3 * run.last_line


def of_whole_log(chosen: Judged, judged: list[Judged], notes: Notes) -> Diagnosis:
    """The chosen run's diagnosis, as far as the rest of the log lets it stand."""
    diagnosis, lines, track = chosen.diagnosis, notes.loss_lines, chosen.track
    if is_glimpse(chosen, notes):
        undated = dataclasses.replace(diagnosis, first_bad_step=None)
        return _LAST_STATE if diagnosis.verdict in ("healthy", "unclear") else undated
    if _is_count(chosen):
        return NOT_UNDERSTOOD
    if diagnosis.verdict == "unclear" and (alarm := notes.alarms.doubt()):
        return dataclasses.replace(diagnosis, evidence=f"{diagnosis.evidence} {alarm.evidence}")
    if diagnosis.verdict != "healthy":
        return diagnosis
    if notes.damage:
        return Diagnosis("unclear", None, notes.damage, "Pass another of the run's logs.")
    # A count that keeps going back is no step, and the scraps that it leaves would hide a rise.
    is_scraps = track.restarts >= 2 and 0 < track.lines < 2 * track.restarts
    if is_scraps or lines.not_understood > max(1, lines.used):
        return NOT_UNDERSTOOD
    if _may_be_skipping(chosen, notes):
        evidence = f"{notes.unread_skips:,} lines may tell of skips, and were not understood."
        return Diagnosis("unclear", None, evidence, _COUNT_SKIPS)
    doubt = notes.alarms.doubt() or notes.silence.doubt()
    return doubt or _of_last_line(chosen, judged) or diagnosis
