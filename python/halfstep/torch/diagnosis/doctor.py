"""Watches a run, traces it when it goes wrong, and stops it when it is hopeless."""

import contextlib
import dataclasses
import logging
import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from halfstep.core.history import History
from halfstep.torch.distributed.shards import device_of
from halfstep.torch.engine import is_distributed
from halfstep.torch.gradients.penalty import Penalties
from halfstep.torch.optimizer import Optimizer, run_state_of
from halfstep.torch.step.reports import Report
from halfstep.torch.step.run_state import Observer

from . import findings
from .findings import Finding
from .live_trace import LiveTrace
from .places import OUTSIDE
from .spoiled import spoiled_weight
from .stopping import collapse
from .trace import Fault, Kind, Trace
from .trial import checked_model, in_either_order, largest_of_ranks, ours
from .values import FP16_LIMIT

logger = logging.getLogger("halfstep")

_SKIPS_TOGETHER = 2
_CALIBRATION_SKIPS = 12  # beyond this, start-up is worth a look
_HALVINGS = 8  # of a scale that used to be right; beyond this, the gradient has exploded
_EXPLODED = 1e4  # times the usual norm
_LONGEST_SPIKE = 8  # steps, after which a milder spike is the new level
_AGREEMENT_INTERVAL = 8  # steps between all-reduces while nothing is traced
_NO_SCALE_HELPS = ("forward-overflow", "invalid-operation", "bad-weights")


class Doctor:
    """Attach it once; the loop stays as it is.

    When skips run together after calibration, or the gradient norm spikes, it traces the next
    passes. If they show that the run cannot go on, `step` raises `TrainingCollapsed`, with the
    cause and the place. The model and the optimizer may come in either order.

    Args:
        patience: stop after this many traced steps in a row fail in a way that no loss scale can
            cure. An exploded gradient gets three times as many. Bad input is left to the
            optimizer's `max_consecutive_skips`, since the next batch may be good.
        process_group: the ranks that act together, by default all. Each must attach a Doctor.

    Attributes:
        finding: what the last trace that found a fault says, or None.
    """

    def __init__(
        self,
        model: nn.Module | torch.optim.Optimizer,
        optimizer: torch.optim.Optimizer | nn.Module,
        *,
        patience: int = 6,
        process_group: Any = None,
    ) -> None:
        module, given = in_either_order(model, optimizer)
        self._model = checked_model(module, "Doctor")
        if not patience >= 1:
            raise ValueError(f"patience is {patience}. It must be 1 or more.")
        self.finding: Finding | None = None
        inner = ours(given, "Doctor")
        self._optimizer = weakref.ref(inner)  # it owns the doctor, and may go when training ends
        self._patience, self._group = patience, process_group
        self._history = History()  # of the good steps
        self._live: LiveTrace | None = None
        self._loss: torch.Tensor | None = None
        self._calls = self._troubled = self._hopeless = 0
        self._good_updates = 0  # before the present trouble
        self._alarm = False  # the next pass is to be traced
        self._current = False  # `finding` belongs to the present trouble
        self._calibrating = False  # there has been no update, and the scale is still falling
        self._seen: Report | None = None
        calls = self._on_backward, self._on_zero_grad, self._after_step, self._agreed_finding
        run_state_of(inner).observers.append(Observer(self, *calls))
        weakref.finalize(inner, _close, weakref.ref(self))

    def close(self) -> None:
        """Detaches it."""
        if self._live is not None:
            self._live.close()
            self._live = None
        optimizer = self._optimizer()
        if optimizer is not None:
            run_state_of(optimizer).detach(self)

    def _on_backward(self, loss: torch.Tensor) -> None:
        if self._live is not None:
            self._loss = loss if self._loss is None else self._loss + loss

    def _on_zero_grad(self) -> None:
        self._loss = None

    def _after_step(self, _: Penalties, /) -> None:
        optimizer = self._optimizer()
        assert optimizer is not None
        log = run_state_of(optimizer).log
        live, self._live = self._live, None
        # A GPU's report arrives a few steps late, and only a traced step waits for it.
        report = log.last if live is None else optimizer.report
        if report is not None and (self._seen is None or report.step != self._seen.step):
            self._watch(optimizer, report)
        self._calls += 1
        ending = log.collapse is not None
        if live is None and not ending:
            if is_distributed():
                if self._calls % _AGREEMENT_INTERVAL:
                    return
            elif not self._alarm:
                return
        assert report is not None or not ending
        weight = 0.0 if live is None or report is None else self._examine(live, report)
        alarm, weight = largest_of_ranks(optimizer, [self._alarm, weight], self._group)
        self._hopeless = self._hopeless + int(weight) if weight else 0
        hopeless = self._hopeless >= 3 * self._patience and not any(
            observer.may_roll_back() for observer in run_state_of(optimizer).observers
        )
        if report is not None and (ending or hopeless):
            self._hopeless = 0
            raise collapse(optimizer, self._story(report), self._agreed_finding())
        if alarm:
            self._live = LiveTrace(self._model)

    def _agreed_finding(self) -> Finding | None:
        """The finding for the present trouble, the same on all ranks. Every rank must call this."""
        mine = self.finding if self._current else None
        if not is_distributed():
            return mine
        everyones: list[Finding | None] = [None] * dist.get_world_size(self._group)
        device = device_of(list(self._model.parameters()))
        # NCCL sends objects from the current GPU.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(everyones, mine, self._group)
        found = [(rank, finding) for rank, finding in enumerate(everyones) if finding is not None]
        if not found:
            return None
        # To a healthy rank, a NaN that a collective brought looks as if it came from outside.
        rank, finding = min(found, key=lambda pair: (pair[1].where == OUTSIDE, pair[1].scale_helps))
        return dataclasses.replace(finding, notes=(*finding.notes, f"Seen on rank {rank}."))

    def _watch(self, optimizer: Optimizer, report: Report) -> None:
        """Raises the alarm if skips run together or the norm spikes. It runs in every step."""
        fell = self._seen is not None and report.loss_scale < self._seen.loss_scale
        self._seen = report
        leapt = (
            not report.skipped
            and self._history.spike(grad_norm=report.unclipped_norm).grad_norm >= 1
        )
        if leapt and self._troubled >= _LONGEST_SPIKE and not self._exploded(report):
            self._history, leapt = History(), False
        if not (report.skipped or leapt):
            if math.isfinite(report.unclipped_norm):
                self._history.add(grad_norm=report.unclipped_norm, skipped=0)
            self._troubled, self._alarm, self._current = 0, False, False
            return
        if not self._troubled:
            self._good_updates = max(0, run_state_of(optimizer).engines.progress.applied - leapt)
        self._troubled += 1
        self._calibrating = self._good_updates == 0 and fell
        starting = self._good_updates == 0 and report.loss_scale > 1
        self._alarm = leapt or self._troubled >= (
            _CALIBRATION_SKIPS if starting else _SKIPS_TOGETHER
        )

    def _exploded(self, report: Report) -> bool:
        return report.unclipped_norm > _EXPLODED * self._history.spike().usual_grad_norm > 0

    def _examine(self, live: LiveTrace, report: Report) -> float:
        """Updates the finding. Returns how hopeless the step was: 0, 1 or 3."""
        loss, self._loss = self._loss, None
        fault = live.close()
        finding: Finding | None
        if fault is not None and report.skipped:
            finding = self._explain(fault, report, 0.0 if loss is None else loss.abs().max().item())
        elif self._alarm and math.isfinite(report.unclipped_norm):
            finding = self._explain_leap(live.trace, report)
        else:
            finding = None
        if finding is None:
            return 0
        if not (self._current and self.finding and self.finding.cause == finding.cause):
            # A scaler that can still come down needs no help.
            quiet = finding.scale_helps and (self._good_updates == 0 or not report.at_floor)
            logger.log(logging.DEBUG if quiet else logging.WARNING, "halfstep: %s", finding)
        self.finding, self._current = finding, True
        if finding.cause in _NO_SCALE_HELPS:
            return 3
        # A loss that is huge from the start, such as a sum, trains once the scale is low enough.
        exploding = finding.cause == "gradient-explosion" and not self._calibrating
        return exploding and (report.skipped or self._exploded(report))

    def _explain(self, fault: Fault, report: Report, loss: float) -> Finding:
        if fault.kind == Kind.INPUT and (name := spoiled_weight(self._model)):
            return findings.bad_weights(name)  # FSDP computes with copies of the weights
        if fault.where == OUTSIDE and fault.backward:
            # An overflow inside the loss function comes out as NaN too, unless the loss is modest.
            modest = loss * report.loss_scale < math.sqrt(torch.finfo(fault.dtype).max)
            invalid = fault.kind == Kind.INVALID and report.loss_scale <= 1 and modest
            if invalid or math.isnan(loss):
                return findings.bad_loss()
        elif not (fault.kind == Kind.OVERFLOW and fault.backward):
            return findings.scale_cannot_help(fault)
        true = fault.peak(report.loss_scale)
        grew = self._good_updates > 0 and report.consecutive_skips > _HALVINGS
        if grew or report.loss_scale <= 1 or FP16_LIMIT < true.value < math.inf:
            return findings.explosion(true, "")
        return findings.scale_too_high(fault, report.loss_scale, None, 1)

    def _explain_leap(self, trace: Trace, report: Report) -> Finding | None:
        # Where the gradient first passes both fp16's range and its usual size, or else its peak.
        peaks = trace.rising_gradients
        if not peaks:
            return None
        usual = self._history.spike().usual_grad_norm
        level = max(FP16_LIMIT, usual) * report.loss_scale
        peak = next((peak for peak in peaks if peak.value > level), peaks[-1])
        true = dataclasses.replace(peak, value=peak.value / report.loss_scale)
        return findings.explosion(
            true, f"Its norm leapt from {usual:.3g} to {report.unclipped_norm:.3g}."
        )

    def _story(self, report: Report) -> str:
        since = f"since update {self._good_updates}" if self._good_updates else "from the start"
        what = f"the gradient norm is {report.unclipped_norm:.3g}"
        if report.skipped:
            what = f"the last {report.consecutive_skips} were skipped"
        return f"{self._troubled} steps have gone wrong {since}, and {what}"


def _close(doctor: "weakref.ref[Doctor]") -> None:
    if (alive := doctor()) is not None:
        alive.close()
