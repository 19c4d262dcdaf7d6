"""Rolls a run back when its model goes bad, and carries on with a lower lr.

A bad step may be the batch's fault. So only many in a row cause a rollback, and the next batch then
tests it: if the trusted weights do no better, the data was at fault, and the rollback is undone.
"""

import copy
import logging
import math
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep import _abi
from halfstep.core.history import History
from halfstep.torch.gradients.penalty import Penalties
from halfstep.torch.optimizer import run_state_of
from halfstep.torch.state.commit import commit
from halfstep.torch.step.run_state import RECOVERY_KEY, Observer

from .clean_buffers import CleanBuffers
from .course import Course
from .judged_step import JudgedStep, is_swing, judge
from .loads import ReplacedBuffers, Rewrites, hook_loads
from .snapshot import Snapshot
from .stopping import collapse
from .trial import checked_model, in_either_order, largest_of_ranks, ours

logger = logging.getLogger("halfstep")

# Bad steps in a row. If one batch in ten is bad, chance gives so many once in 10^9 steps.
_PATIENCE = 9
_SWING_PATIENCE = 45
_BACKOFFS = 3  # that the restored loss scale may need before a rollback can be tested


@dataclass
class _Point:
    step: int
    snapshot: Snapshot
    history: History
    rollbacks: int  # how many there had been

    def __str__(self) -> str:
        return f"the state after step {self.step}" if self.step else "the first state"


@dataclass
class _Position:
    """What a rollback changes, beside a snapshot's contents."""

    course: Course
    progress: _abi.Progress
    lr_factor: float
    ramp_left: int


@dataclass
class _Undo:
    """The run as it was before a rollback that has not been tested yet."""

    snapshot: Snapshot
    position: _Position
    reason: str
    backoffs: int = 0  # of the loss scale since


def _writable(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).resolve()
    path.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()
    return path


class Recovery:
    """Attach it once; the loop stays as it is. Bad batches in a healthy run change nothing.

    It goes back to a state that has proved good when a weight becomes NaN, or when nine steps in a
    row are skipped, or spike, and the next batch shows that the data is not at fault. Then it cuts
    the lr, on top of any scheduler, and raises it again slowly. If that breaks the model again, the
    next cut stays. The optimizer and the model may come in either order.

    Args:
        model: so that its buffers go back too. One that a bad batch poisons is restored alone.
        interval: a state is kept every so many good steps, and trusted after as many more.
        lr_cut: each rollback multiplies the lr by this.
        ramp: steps until the lr is full again. It doubles with each further rollback.
        max_rollbacks: raise `TrainingCollapsed` after this many. The count starts again
            `ramp` good steps after the ramp's end.
        offload: keep the two copies of the state in host memory.
        folder: keep them in files in this folder, where they take no memory.
        process_group: the ranks that act together, by default all. Each must attach a Recovery.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | nn.Module,
        model: nn.Module | torch.optim.Optimizer | None = None,
        *,
        interval: int = 50,
        lr_cut: float = 0.25,
        ramp: int = 500,
        max_rollbacks: int = 8,
        offload: bool = False,
        folder: str | os.PathLike[str] | None = None,
        process_group: Any = None,
    ) -> None:
        module, given = in_either_order(model, optimizer)
        self._optimizer = optimizer = ours(given, "Recovery")
        self._model = None if module is None else checked_model(module, "Recovery")
        self._run = run_state_of(optimizer)
        if any(isinstance(observer.owner, Recovery) for observer in self._run.observers):
            raise ValueError("This optimizer has a Recovery already. Call its close() first.")
        if not 0 < lr_cut <= 1:
            raise ValueError(f"lr_cut is {lr_cut}. It must be above 0 and at most 1.")
        counts = (("interval", interval, 1), ("ramp", ramp, 1), ("max_rollbacks", max_rollbacks, 0))
        for name, count, least in counts:
            if not isinstance(count, int) or count < least:
                raise ValueError(f"{name} is {count!r}. It must be an integer, {least} or more.")
        self._folder = None if folder is None else _writable(folder)
        self._host, self._group = offload or folder is not None, process_group
        self._interval, self._lr_cut, self._ramp = interval, lr_cut, ramp
        self._max_rollbacks = max_rollbacks
        self._rewrites = Rewrites(optimizer) if self._model is None else None
        self._loss: torch.Tensor | None = None
        self._start()
        observer = Observer(self, self._on_backward, self._on_zero_grad, self._after_step)
        observer.may_roll_back = self._may_roll_back
        self._run.observers.insert(0, observer)  # a Doctor must not stop what can be rolled back
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_state_dict_pre_hook(self._save),
            optimizer.register_load_state_dict_post_hook(self._start),
        ]
        if self._model is not None:
            self._handles += hook_loads(self._model, optimizer, self._on_load)

    @property
    def rollbacks(self) -> int:
        """How many there have been, without those that were undone."""
        return self._course.rollbacks

    @property
    def lr_factor(self) -> float:
        """What each group's lr is multiplied by inside the step."""
        return self._run.lr_factor

    def close(self) -> None:
        """Detaches it, frees its copies, and gives the optimizer its full lr."""
        if self._run.detach(self):
            self._run.extras.pop(RECOVERY_KEY, None)
            self._run.lr_factor, self._run.ramp_left = 1.0, 0
        for handle in self._handles:
            handle.remove()
        self._forget_states()
        self._buffers, self._replaced = CleanBuffers(None, self._host), ReplacedBuffers(None)

    # Following the run.

    def _start(self, *_: Any) -> None:
        """Starts afresh, when attached or after a load. The next step's state is then trusted."""
        self._course = Course.loaded(self._run.extras.get(RECOVERY_KEY))
        self._buffers = CleanBuffers(self._model, self._host)
        self._replaced = ReplacedBuffers(self._model)
        self._loss = None
        self._loaded = False  # weights have been loaded since the last step
        self._forget_states()

    def _forget_states(self) -> None:
        self._trusted: _Point | None = None
        self._candidate: _Point | None = None
        self._undo: _Undo | None = None
        self._since_kept = 0
        self._good_badness = 0.0  # of the last good step
        self._moved = False  # an update has been applied since the trusted state was in place
        self._end_trouble()

    def _end_trouble(self) -> None:
        self._bad_steps: list[JudgedStep] = []  # in a row
        self._blames_data = False

    def _on_load(self, module: nn.Module) -> None:
        self._buffers.keep(module)
        self._note_load()

    def _note_load(self) -> None:
        if self._trusted is not None:  # Otherwise the optimizer has just been loaded too.
            self._course.history, self._loaded = History(), True
            self._forget_states()

    def _save(self, *_: Any) -> None:
        self._run.extras[RECOVERY_KEY] = self._course.saved()

    def _before_step(self, *_: Any) -> None:
        loaded = self._rewrites is not None and self._rewrites.were_loaded()
        if loaded or (self._trusted and not self._trusted.snapshot.fits(self._optimizer)):
            self._note_load()
        self._keep_first_state()

    def _keep_first_state(self) -> None:
        # Not at attachment, after which weights may still be loaded, cast or broadcast.
        if self._trusted is None:
            self._mend_buffers(thorough=True)
            progress = self._run.engines.progress
            self._trusted = self._point(progress.applied + progress.skipped)

    def _point(self, step: int) -> _Point:
        snapshot = Snapshot(self._optimizer, self._model, self._host, self._folder)
        return _Point(step, snapshot, copy.deepcopy(self._course.history), self.rollbacks)

    def _mend_buffers(self, thorough: bool) -> None:
        if names := self._buffers.follow(thorough):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            logger.warning("halfstep: a pass poisoned the buffer %s%s. Restored.", names[0], more)

    def _on_backward(self, loss: torch.Tensor) -> None:
        if self._run.release is not None:  # Weights may be updated during this pass.
            self._before_step()
        self._loss = loss.sum() if self._loss is None else self._loss + loss.sum()

    def _on_zero_grad(self) -> None:
        self._loss = None

    def _may_roll_back(self) -> bool:
        return self._undo is not None or (self._moved and not self._blames_data)

    # Judging a step.

    def _after_step(self, penalties: Penalties, /) -> None:
        self._keep_first_state()
        if self._course.lr_limit < 1 and self._run.lr_factor >= self._course.lr_limit:
            # The optimizer ramps towards 1, so that no cut outlives the Recovery.
            self._run.lr_factor, self._run.ramp_left = self._course.lr_limit, self._ramp
        step, ruined = self._judge(penalties)
        self._replaced.note_step()
        self._mend_buffers(thorough=step.masked or step.badness == math.inf)
        if ruined:
            self._roll_back(step, "a weight was NaN", certain=True)
        # A fully masked batch shows nothing, so it does not end a series of bad steps.
        elif not (step.masked and step.badness < 1 and self._bad_steps):
            self._act_on(step)
        if self._rewrites is not None:
            self._rewrites.note_step()

    def _take_loss(self, penalties: Penalties) -> float:
        """The step's loss for each sample, or -inf if it is unknown or the scale spoiled it."""
        loss, self._loss = None if self._loss is None else self._loss.item(), None
        if loss is None or penalties.explain(loss):
            return -math.inf
        return loss / self._run.log.latest_sample_size()

    def _judge(self, penalties: Penalties) -> tuple[JudgedStep, bool]:
        """Judges by the highest loss and norm of any rank, and says if a weight has become NaN."""
        assert self._trusted is not None
        report, loss = self._optimizer.report, self._take_loss(penalties)
        failed = report.skipped or math.isnan(loss)
        ruined = failed and self._moved and self._trusted.snapshot.weights_became_nan()
        mine = [-math.inf if math.isnan(x) else x for x in (loss, report.unclipped_norm)]
        mine += [math.isnan(loss), report.skipped, report.loss_scale, ruined, self._loaded]
        loss, norm, nan, skipped, scale, any_ruined, loaded = largest_of_ranks(
            self._optimizer, mine, self._group
        )
        if loaded and not self._loaded:  # on another rank
            self._note_load()
            self._keep_first_state()
        self._loaded = False

        loss = math.nan if nan else loss
        step = judge(self._course.history, report.step, bool(skipped), scale, loss, norm)
        return step, bool(any_ruined and not loaded)

    def _act_on(self, step: JudgedStep) -> None:
        assert self._trusted is not None
        if self._undo is not None:
            self._test_rollback(step, self._undo)
            return
        if not (step.skipped or self._moved):
            self._trusted.snapshot.keep_scale(self._optimizer)  # calibration need not be repeated
            self._moved = True
        if step.badness < 1:
            self._course.longest = max(self._course.longest, len(self._bad_steps))
            for spike in self._bad_steps:  # They ended by themselves, so they were noise.
                if spike.badness < math.inf and not self._blames_data:
                    self._course.add(spike.loss, spike.norm)
            self._note_good_step(step)
        elif self._moved:  # Before the first update, no rollback could help.
            self._bad_steps.append(step)
            count = len(self._bad_steps)
            least = _SWING_PATIENCE if is_swing(self._good_badness, self._bad_steps) else _PATIENCE
            patience = max(least, 2 * self._course.longest) + self._course.unsettled
            last_chance = self._run.log.collapse is not None and not self._blames_data
            if count >= patience or last_chance:
                self._roll_back(step, f"{step.trouble} ({count} bad steps in a row)")

    def _note_good_step(self, step: JudgedStep) -> None:
        assert self._trusted is not None
        course = self._course
        course.add(step.loss, step.norm)
        self._good_badness = step.badness
        self._end_trouble()
        if course.unsettled and self._run.lr_factor >= course.lr_limit:
            course.calm += 1
            course.unsettled = 0 if course.calm >= self._ramp else course.unsettled

        self._since_kept += 1
        if self._since_kept >= self._interval:
            self._mend_buffers(thorough=True)
            self._trusted, self._candidate = self._candidate or self._trusted, None
            self._since_kept = 0
            try:
                self._candidate = self._point(step.number)
            except OSError as error:  # A full disk must not end a healthy run.
                logger.warning("halfstep: Recovery could not copy step %d: %s", step.number, error)

    # Rolling back.

    def _position(self) -> _Position:
        run = self._run
        return _Position(self._course, run.engines.progress, run.lr_factor, run.ramp_left)

    def _go_to(self, snapshot: Snapshot, position: _Position, undo: _Undo | None) -> None:
        """Restores the snapshot and the position. An interruption leaves all or none of it done."""
        run, restore = self._run, snapshot.prepare(self._optimizer, self._replaced.slots)
        moved = self._trusted is not None and snapshot is not self._trusted.snapshot

        def change() -> None:
            restore()
            run.saved_steps.catch_up()
            run.engines.progress = position.progress
            run.lr_factor, run.ramp_left = position.lr_factor, position.ramp_left
            self._course, self._undo, self._moved = position.course, undo, moved
            self._candidate, self._since_kept = None, 0
            if not position.progress.collapsed_at:
                run.log.forget_waiting()

        run.log.catch_up()
        commit(change)
        self._buffers.keep_all()
        self._replaced.note_rollback()

    def _roll_back(self, step: JudgedStep, reason: str, certain: bool = False) -> None:
        assert self._trusted is not None
        course, undo, after = self._course, None, self._position()
        if certain:
            after.course = replace(course, history=copy.deepcopy(self._trusted.history))
        else:
            self._candidate = None  # This frees memory for a copy of the present state.
            undo = _Undo(self._point(step.number).snapshot, self._position(), reason)
        after.progress.consecutive_skips = after.progress.collapsed_at = 0
        spent = course.unsettled >= self._max_rollbacks
        if not spent:
            rollbacks, unsettled = course.rollbacks + 1, course.unsettled + 1
            after.course = replace(after.course, rollbacks=rollbacks, unsettled=unsettled, calm=0)
            after.lr_factor *= self._lr_cut
            after.ramp_left = self._ramp << min(course.unsettled, 20)
            # The last cut had proved good, so it was the ramp that broke the model.
            if course.unsettled and self._trusted.rollbacks == course.rollbacks:
                after.course.lr_limit = after.lr_factor
        self._go_to(self._trusted.snapshot, after, undo)
        if undo is None:
            self._end_trouble()
        if not spent:
            logger.warning(
                "halfstep: in step %d %s. Rolled back to %s, with the lr times %.3g%s (%d of %d).",
                *(step.number, reason, self._trusted, after.lr_factor),
                " from now on" if after.course.lr_limit < course.lr_limit else "",
                *(course.unsettled + 1, self._max_rollbacks),
            )
        elif undo is None:
            raise self._collapse(reason)

    def _test_rollback(self, step: JudgedStep, undo: _Undo) -> None:
        """Keeps a rollback if the trusted weights did clearly better than those they replaced."""
        assert self._trusted is not None
        if step.overflowed and undo.backoffs < _BACKOFFS and self._run.log.collapse is None:
            undo.backoffs += 1
        elif not step.badness < 0.5 * min(bad.badness for bad in self._bad_steps[-3:]):
            self._undo_rollback(step, undo)
        elif undo.position.course.unsettled >= self._max_rollbacks:
            self._go_to(self._trusted.snapshot, self._position(), None)
            self._end_trouble()
            raise self._collapse(undo.reason)
        else:
            self._course.history = copy.deepcopy(self._trusted.history)
            self._undo, self._moved = None, True
            self._note_good_step(step)

    def _undo_rollback(self, step: JudgedStep, undo: _Undo) -> None:
        assert self._trusted is not None
        before, progress = undo.position, self._run.engines.progress
        if step.skipped:
            progress.consecutive_skips += before.progress.consecutive_skips
        course = replace(
            before.course, longest=max(before.course.longest, len(self._bad_steps) + 1)
        )
        if step.badness < math.inf:  # the data has changed, and this is its new level
            course.history = History()
            course.add(step.loss, step.norm)
            self._trusted.history = copy.deepcopy(course.history)
        self._go_to(undo.snapshot, replace(before, course=course, progress=progress), None)
        self._bad_steps.append(step)
        self._blames_data = True
        logger.warning(
            "halfstep: step %d was no better with %s, so the data is at fault. Undid the rollback.",
            *(step.number, self._trusted),
        )

    def _collapse(self, reason: str) -> Exception:
        doctors = (each.finding for each in self._run.observers if each.finding is not None)
        finding = next((ask() for ask in doctors), None)
        gave_up = f"Recovery gave up after {self._course.unsettled} rollbacks"
        return collapse(
            self._optimizer, f"{reason}. {gave_up}, and restored {self._trusted}", finding
        )
