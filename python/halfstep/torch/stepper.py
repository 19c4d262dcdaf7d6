"""Runs one step: a single call into C where it can, and scan, decide and update apart otherwise."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halfstep import _structs
from halfstep._structs import new_job
from halfstep.torch.agreement import check_agreement, common_scale
from halfstep.torch.batch import Batch
from halfstep.torch.engine import Engine, as_bytes, has_kernels, is_capturing, read_struct
from halfstep.torch.groups import Settings
from halfstep.torch.journal import Journal, Outcome
from halfstep.torch.offload import Offload
from halfstep.torch.roster import Roster
from halfstep.torch.scaling import Scaling
from halfstep.torch.sharding import Shards
from halfstep.torch.state import State
from halfstep.torch.tensors import CPU, device_of, note_written

# A job for each device, the home device's first.
Jobs = list[tuple[Engine, _structs.Job]]

# As HALFSTEP_SKIPPED_TOO_LARGE has it. Here it only picks the ranks that a report names.
_TOO_LARGE = 2.0**63


def _keep_state(batch: Batch, states: dict[Tensor, State]) -> None:
    for parameter, state in batch.new_states.items():
        states[parameter].clear()
        states[parameter].update(state)


class Stepper:
    def __init__(self, offload: bool) -> None:
        self.journal = Journal()
        self._offload = Offload() if offload else None
        self._engines: dict[torch.device, Engine] = {}
        self._home = self._engine(CPU)

    def _engine(self, device: torch.device) -> Engine:
        if device not in self._engines:
            self._engines[device] = Engine(device)
        return self._engines[device]

    def _move_home(self, parameters: Sequence[Tensor]) -> Engine:
        """The first parameter's device decides, and holds the run's counters."""
        device = device_of(parameters[0]) if parameters and self._offload is None else CPU
        home = self._engine(device if has_kernels(device) else CPU)
        if home is not self._home:
            self.journal.catch_up()
            home.view("progress").copy_(self._home.view("progress"))
            self._home = home
        return home

    @property
    def progress(self) -> _structs.Progress:
        return read_struct(_structs.Progress, self._home.view("progress"))

    @progress.setter
    def progress(self, progress: _structs.Progress) -> None:
        self._home.view("progress").copy_(as_bytes(progress))

    def raise_collapse(self) -> None:
        if self.journal.collapse is not None:
            latch = _structs.Progress.collapsed_at
            self._home.view("progress")[latch.offset : latch.offset + latch.size].zero_()
            self.journal.raise_collapse()

    def _set_scaling(self, job: _structs.Job, scaling: Scaling) -> None:
        home = self._home
        job.grad_factor = scaling.factor
        scale = scaling.loss_scale
        job.loss_scale = home.put("loss_scale", 0.0 if scale is None else scale)
        if scale is None:
            job.loss_scale = None
        elif scaling.unscaled:
            job.loss_scale = home.put("grad_scale", 1.0)
        if scaling.device_factor is not None:
            job.device_grad_factor = home.put("grad_factor", scaling.device_factor)
        if scaling.found_overflow is not None:
            job.found_overflow = home.put("found_overflow", scaling.found_overflow)
        if scaling.scaler is not None:
            job.scaler = scaling.scaler._address(home.device)
            job.flags |= _structs.HOLD_SCALER if scaling.hold else 0

    def create_state(
        self,
        roster: Roster,
        settings: Sequence[Settings],
        grads: list[Tensor | None],
        states: dict[Tensor, State],
    ) -> None:
        """What a step with these gradients would create, without the step or any other rank."""
        home = self._move_home(roster.parameters)
        try:
            _keep_state(Batch(roster, settings, grads, states, home.device, self._offload), states)
        finally:
            if self._offload is not None:
                self._offload.finish()

    def step(
        self,
        roster: Roster,
        settings: Sequence[Settings],
        grads: list[Tensor | None],
        states: dict[Tensor, State],
        job: _structs.Job,
        scaling: Scaling,
    ) -> Scaling:
        """`job` has the optimizer's own settings. Returns the scaling that was used."""
        home, shards, answer = self._move_home(roster.parameters), roster.shards, None
        try:
            try:
                batch = Batch(roster, settings, grads, states, home.device, self._offload)
                jobs = self._describe(batch, job, len(roster.parameters))
                self._set_scaling(job, scaling)
                alone = len(jobs) == 1 and not shards.groups and self._offload is None
                in_parts = not alone or scaling.totals is not None
                if in_parts:
                    self._check_and_scan(jobs, scaling.totals, shared=bool(shards.groups))
            except Exception:
                shards.refuse()
                raise
            if shards.groups:
                scaling, answer = self._agree(shards, job, scaling)
            if in_parts:
                self._decide_and_update(batch, jobs)
            else:
                home.run(_structs.STEP, job, "report")
        finally:
            if self._offload is not None:
                self._offload.finish()

        _keep_state(batch, states)
        if not home.known_to_have_skipped():
            for weight, working in batch.write_backs:
                weight.copy_(working)
            note_written(roster.parameters, grads)
        outcome = Outcome([engine.memory for engine, _ in jobs], roster.names, answer)
        if is_capturing(home.device):
            self.journal.captured = outcome
        else:
            self.journal.add(outcome)
        return scaling

    def _describe(self, batch: Batch, job: _structs.Job, tensor_count: int) -> Jobs:
        jobs = [(self._home, job)]
        for device in batch.devices[1:]:
            if is_capturing(self._home.device):
                raise RuntimeError("a step on several devices cannot be captured in a CUDA graph.")
            other = new_job()
            other.seed = job.seed
            jobs.append((self._engine(device), other))
        for engine, its_job in jobs:
            its_job.tensor_reports = engine.reserve(tensor_count)
            its_job.progress = engine.address("progress")
            batch.describe(its_job, engine.device)
        return jobs

    def _check_and_scan(self, jobs: Jobs, known: Tensor | None, shared: bool) -> None:
        """Leaves all devices' totals on the home device."""
        (home, job), *others = jobs
        for engine, its_job in jobs:
            engine.run(_structs.CHECK, its_job)
        if self._offload is not None:
            self._offload.download()
        # A rank cannot know that the others need no scan.
        needed = shared or job.max_grad_norm or job.loss_scale or known is not None
        if job.flags & _structs.NO_CHECK and not needed:
            return
        job.flags &= ~_structs.NO_CHECK
        if known is not None:
            home.view("totals", torch.float64).copy_(known)
            return
        for engine, its_job in jobs:
            engine.run(_structs.SCAN, its_job, "totals")
        for engine, _ in others:
            theirs = engine.view("totals", torch.float64).to(home.device)
            home.view("totals", torch.float64).add_(theirs)

    def _agree(self, shards: Shards, job: _structs.Job, scaling: Scaling) -> tuple[Scaling, Tensor]:
        """Adds up the ranks' totals. Returns the scaling to use, and the ranks' answer."""
        home, standby = self._home, scaling.standby
        totals = home.view("totals", torch.float64)
        scale = None if scaling.loss_scale is None else home.view("loss_scale", torch.float32)[0]
        largest = totals[1] * abs(scaling.factor)
        if scale is not None and not scaling.unscaled:
            largest /= scale
        too_large = largest >= _TOO_LARGE
        if job.found_overflow:
            # A GradScaler may tell every rank, so this names one only if no scan does.
            found = home.view("found_overflow", torch.float32)[0] != 0
            totals[0].masked_fill_(found, math.inf)
            too_large |= found
        plain = scale is None and standby is None
        answer = shards.add_up(totals, scale, plain=plain, too_large=too_large)
        # A GPU is waited for only when the scale is unknown. A refusal elsewhere makes it skip.
        scaled = (answer.is_cpu or standby is not None) and check_agreement(answer)
        if scaled and standby is not None:
            scaling = replace(standby, loss_scale=common_scale(answer))
            self._set_scaling(job, scaling)
        return scaling, answer

    def _decide_and_update(self, batch: Batch, jobs: Jobs) -> None:
        (home, job), *others = jobs
        home.run(_structs.DECIDE, job, "totals", "report")
        for engine, other in others:
            engine.view("report").copy_(home.view("report"))
            engine.run(_structs.UPDATE, other, "report")
        self._update_home(batch, job)

    def _update_home(self, batch: Batch, job: _structs.Job) -> None:
        home, reports = self._home, job.tensor_reports
        if self._offload is None:
            home.run(_structs.UPDATE, job, "report")
        elif not home.known_to_have_skipped():
            for begin, end in self._offload.pieces():
                batch.describe(job, CPU, begin, end)
                job.tensor_reports = reports + begin * ctypes.sizeof(_structs.TensorReport)
                home.run(_structs.UPDATE, job, "report")
