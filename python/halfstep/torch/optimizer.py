"""What every halfstep optimizer shares. A subclass adds a signature and the name of its rule."""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, Protocol, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from halfstep import _structs
from halfstep._structs import new_job
from halfstep.torch import arguments, checkpoint, masters, partitions
from halfstep.torch.callers import warn_caller
from halfstep.torch.edit_watch import EditWatch
from halfstep.torch.groups import Settings, check_group, settings_of, with_listed_params
from halfstep.torch.ledger import Ledger
from halfstep.torch.passes import scaled
from halfstep.torch.penalty import Penalties, Tensors, scaled_grad
from halfstep.torch.reports import Report
from halfstep.torch.roster import Roster
from halfstep.torch.scaler import LossScaler
from halfstep.torch.scaling import Scaling, scaling_of, warn_if_unscaled
from halfstep.torch.stepper import Stepper
from halfstep.torch.strays import Strays
from halfstep.torch.tensors import attributes

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

# Some of the originals lack these, and every optimizer here takes them.
_HINTS = {"foreach", "fused", "capturable", "differentiable"}
_NO_GRADIENT = (
    "no parameter has a gradient, so this first step changes nothing. Call opt.backward(loss), "
    "step() and zero_grad() in that order. If the model's parameters were replaced, as by "
    "to_empty or load_state_dict(assign=True), make the optimizer after that."
)


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes; `Optimizer` describes them."""

    max_grad_norm: float | None
    master: str
    moments: str
    scaler: LossScaler | Literal["auto"] | None
    check_finite: bool
    offload: bool
    max_consecutive_skips: int
    process_group: Any
    seed: int


class Observer(Protocol):
    def _on_backward(self, loss: Tensor) -> None:
        """Before `backward`'s pass, with the unscaled loss over its sample size."""

    def _on_zero_grad(self) -> None:
        """The losses since the last step have been dropped."""

    def _after_step(self, penalties: Penalties, /) -> None:
        """When the report is ready, and before a collapse is raised."""


class Optimizer(torch.optim.Optimizer):
    """Unscales, checks, clips, updates and casts in one call into C.

    A step never writes gradients, and one that is skipped or refused changes no weight or moment.

    Args:
        max_grad_norm: clip to this global norm inside the step.
        master: how 16-bit weights keep their precision: "fp32", "split" (bfloat16 only, exact in
            half the memory) or "stochastic" (no master). "auto" is exact. May be set per group.
        moments: "fp32", "bf16" or "int8". May be set per group.
        scaler: the `LossScaler` of `backward`, or None. "auto" scales unless all is bfloat16.
        check_finite: False drops the scan from a step that needs it for nothing else.
        offload: keep the state on the host, and step there.
        max_consecutive_skips: raise `TrainingCollapsed` after this many.
        process_group: the ranks that each hold other parameters of the model, or other shards that
            are not DTensors. They then share one norm and one decision.
        seed: of stochastic rounding; the same on every rank.
    """

    _rule: ClassVar[str]
    _moment_names: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    # For each option of the library's: the group's key, and the value that turns it on.
    _flags: ClassVar[Mapping[int, tuple[str, bool]]] = {}
    _clip_eps = 1e-6
    _zero: Any

    def __init__(
        self,
        params: Params,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        master: str = "auto",
        moments: str = "fp32",
        scaler: LossScaler | Literal["auto"] | None = "auto",
        check_finite: bool = True,
        offload: bool = False,
        max_consecutive_skips: int = 50,
        process_group: Any = None,
        seed: int = 0,
        **hints: bool | None,
    ) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError("hs.Optimizer is only a base class. Use hs.AdamW or another subclass.")
        arguments.refuse_keywords(hints.keys() - _HINTS, type(self), Options.__annotations__)
        arguments.check_options(check_finite, offload, seed, process_group)
        params = arguments.parameters_or_groups(params)
        if not (scaler is None or scaler == "auto" or isinstance(scaler, LossScaler)):
            raise TypeError(
                f'scaler is {scaler!r}. Pass an hs.LossScaler, "auto" or None; '
                "a GradScaler is used as scaler.step(opt)."
            )
        self.max_grad_norm = max_grad_norm
        self.check_finite = check_finite
        self.max_consecutive_skips = max_consecutive_skips
        self.scaler: LossScaler | None = LossScaler() if scaler == "auto" else scaler
        self._scale_bf16 = scaler != "auto"
        self._offload, self._seed = offload, seed
        zero, self._process_group = partitions.enclosing_zero(process_group)
        self._start()
        self._new_job()
        super().__init__(params, {**defaults, **hints, "master": master, "moments": moments})
        # A flattened torch.distributed.checkpoint restores only the keys that a group has.
        self.param_groups[0].setdefault(checkpoint.RUN_KEY, None)
        if zero is not None:
            # Every rank has the whole gradient, and must scale it alike whichever part it steps.
            self._zero, self._ledger.process_group = zero, None
            partitions.ride_in_state_dict(self, zero)

    def _start(self) -> None:
        """Sets up what is never copied or pickled."""
        self._zero = None  # the ZeroRedundancyOptimizer around this one
        self._stepper = Stepper(self._offload)
        self._ledger = Ledger(self._with_gradients, self._process_group)
        self._edit_watch = EditWatch(self._ledger.parameters)
        self._strays = Strays()
        self._penalties = Penalties()
        self._cached_roster: Roster | None = None
        self._observers: list[Observer] = []
        self._replicators: weakref.WeakSet[Any] = weakref.WeakSet()  # DDP around the parameters
        self._warned_unscaled = False
        self._awaits_first_step = True
        self._lr_factor = 1.0  # on top of any scheduler
        self._extras: dict[str, Any] = {}  # JSON data that rides in checkpoints
        self._handed_over: Scaling | None = None  # by hs.GradScaler, for one step
        if self.scaler is not None:
            self.scaler._members.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """As with PyTorch's optimizers, hooks and a scheduler's wrapper stay behind."""
        settings = ("max_grad_norm", "check_finite", "max_consecutive_skips", "scaler")
        private = ("_scale_bf16", "_offload", "_process_group", "_seed")
        kept = {name: getattr(self, name) for name in settings + private}
        return {**super().__getstate__(), **kept, "_run": checkpoint.save_run(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_run"})
        if "_run" in state:
            self._start()
            checkpoint.parse_run(state["_run"]).restore(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimizer":
        memo[id(self._process_group)] = self._process_group  # which cannot be copied
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(with_listed_params(param_group, len(self.param_groups)))
        try:
            check_group(self, self.param_groups[-1], len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        added = self.param_groups[-1]["params"]
        self._edit_watch.start([p for p in added if p.dtype == torch.float16])

    def _parameters(self) -> list[Tensor]:
        return [p for group in getattr(self, "param_groups", ()) for p in group["params"]]

    def _with_gradients(self) -> list[Tensor]:
        if self._zero is None:
            return self._parameters()
        return [p for group in self._zero.param_groups for p in group["params"]]

    def _roster(self) -> Roster:
        for group in self.param_groups:  # which may have been taken from another optimizer
            for key in self.defaults.keys() - group.keys():
                group[key] = self.defaults[key]
        roster = self._cached_roster
        if roster is None or not roster.matches(self.param_groups):
            if self._zero is None:
                partitions.check_group(self._parameters(), self._process_group)
            self._replicators = weakref.WeakSet(partitions.ddp_wrappers(self._with_gradients()))
            roster = self._cached_roster = Roster(self.param_groups, self._process_group)
        return roster

    def _settings(self, group: Mapping[str, Any], index: int) -> Settings:
        return settings_of(self, group, index)

    def _new_job(self) -> _structs.Job:
        limit = self.max_grad_norm
        if limit is not None and not (hasattr(limit, "__float__") and limit >= 0):
            raise ValueError(f"max_grad_norm is {limit!r}. It must be a number above 0, or None.")
        if not self.max_consecutive_skips or self.max_consecutive_skips < 1:
            raise ValueError(
                f"max_consecutive_skips is {self.max_consecutive_skips}. It must be 1 or more."
            )
        job = new_job()
        job.max_grad_norm, job.clip_eps = limit or 0.0, self._clip_eps
        job.max_consecutive_skips = int(min(self.max_consecutive_skips, 2**62))
        job.seed, job.flags = self._seed, 0 if self.check_finite else _structs.NO_CHECK
        return job

    # The loss scale.

    def _active_scaler(self) -> LossScaler | None:
        if self.scaler is None or self._scale_bf16:
            return self.scaler
        types = set(attributes(self._with_gradients(), "dtype"))
        return None if types <= {torch.bfloat16} else self.scaler

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """PyTorch's GradScaler cannot unscale fp16 gradients, so it hands us the scale instead.

        For other gradients, and under hs.GradScaler, the usual path serves, on which frameworks
        can clip and see skips.
        """
        if not self._fused_scaling and self._ledger.grad_scaler() is not None:
            return False
        return self._fused_scaling or any(p.dtype == torch.float16 for p in self._parameters())

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, always: bool) -> None:
        self._fused_scaling = always

    _fused_scaling = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(self, loss: Tensor, sample_size: float | Tensor = 1, **kwargs: Any) -> None:
        """Backpropagates scale * loss / sample_size. Other keywords go to `loss.backward`.

        `sample_size` is the whole step's total in every micro-batch, and equal on all ranks.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"opt.backward got {arguments.kind_of(loss)}. Pass the loss as a tensor: "
                "output.loss of a model's output, and without .item()."
            )
        if isinstance(sample_size, Tensor):
            sample_size = float(sample_size) if sample_size.is_cpu else sample_size.reshape(())
        if not isinstance(sample_size, Tensor) and not 0 < sample_size < math.inf:
            raise ValueError(f"sample_size is {sample_size}. It must be a finite number above 0.")
        for observer in self._observers:
            observer._on_backward(loss.detach().float() / sample_size)
        scaler = self._active_scaler()
        with torch.enable_grad():
            if scaler is not None:
                self._strays.search(loss)
                self._ledger.leading = True
                loss = scaled(loss, scaler._ticket(self), sample_size)
            elif isinstance(sample_size, Tensor) or sample_size != 1:
                loss = loss.float() / sample_size
        loss.backward(**kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def grad(
        self, outputs: Tensors, inputs: Tensors, grad_outputs: Tensors | None = None, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        """`torch.autograd.grad`, computed under the loss scale and returned unscaled in float32.
        `grad_outputs` defaults to ones. With `create_graph=True` it serves a gradient penalty."""
        # Only a scaler that hears of the loop's overflows will back off from this one's.
        own_in_use = self._awaits_first_step or self._ledger.has_had_scaled_pass()
        scaler = self._ledger.grad_scaler() or (self._active_scaler() if own_in_use else None)
        scale = None if scaler is None else scaler._ticket(self).scale
        watched = self._penalties if self._observers else None
        return scaled_grad(scale, watched, outputs, inputs, grad_outputs, kwargs)

    def multiply_grads(self, c: float | Tensor) -> None:
        """Multiplies the next step's gradients by `c`, such as 1 / sample size, in the step."""
        ledger = self._ledger
        if isinstance(c, Tensor) and not c.is_cpu:
            factor = c.detach().float().reshape(())
            ledger.device_factor = factor * (
                1 if ledger.device_factor is None else ledger.device_factor
            )
        elif math.isfinite(ledger.factor * float(c)):
            ledger.factor *= float(c)
        else:
            raise ValueError(
                f"multiply_grads got {float(c)}. It must be finite; is a sample size 0?"
            )

    def accept_grad_edits(self) -> None:
        """Says that edits to scaled gradients were meant, and have left them scaled."""
        self._ledger.accept_edits()
        self._edit_watch.mark()

    # The step.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients, or skips and says why in `report`. They are left as they are.

        Raises:
            TrainingCollapsed: after `max_consecutive_skips` skipped steps in a row.
        """
        try:
            return self._step(closure)
        except BaseException:
            # PyTorch's GradScaler would leave these, and multiply the next scale by this one.
            if vars(self).pop("found_inf", None) is not None:
                vars(self).pop("grad_scale", None)
            raise

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            if not callable(closure):
                raise TypeError(
                    f"opt.step got {arguments.kind_of(closure)}, not a closure. "
                    "Call opt.backward(loss), and then opt.step()."
                )
            with torch.enable_grad():
                loss = closure()
        roster = self._roster()
        grads = roster.gradients()
        own_grads = roster.local_grads(grads)
        try:
            settings = [self._settings(group, i) for i, group in enumerate(self.param_groups)]
            if partitions.is_placeholder_step(self.param_groups):
                self._stepper.create_state(roster, settings, own_grads, self.state)
                return loss
            job, scaling = self._new_job(), scaling_of(self, roster, grads)
        except Exception:
            roster.shards.refuse()
            raise
        if self._awaits_first_step:
            self._awaits_first_step = False
            if grads and not roster.shards.groups and all(g is None for g in grads):
                warn_caller(_NO_GRADIENT)
        scaling = self._stepper.step(roster, settings, own_grads, self.state, job, scaling)
        if scaling.standby is not None:  # which was not needed
            warn_if_unscaled(self, roster, grads)
        self._ledger.note_step()
        if scaling.scaler is not None:
            scaling.scaler._note_step(self, advanced=not scaling.hold)
        penalties, self._penalties = self._penalties, Penalties()
        for observer in list(self._observers):
            observer._after_step(penalties)
        self._stepper.raise_collapse()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch wraps `step` for hooks and the profiler, which costs as much as stepping 200,000
        elements. This goes round its wrapper while neither is in use."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            return (wrapped if watched else func)(self, *args, **kwargs)

        return step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._ledger.note_zeroed()
        for observer in self._observers:
            observer._on_zero_grad()

    @property
    def report(self) -> Report:
        """The last step. On a GPU, reading this waits for it."""
        journal = self._stepper.journal
        report = journal.latest()
        if report is None:
            raise AttributeError("there is no report before the first step.")
        if journal.captured is not None:
            self._stepper.raise_collapse()
        return report

    # Masters and checkpoints.

    def master(self, parameter: Tensor) -> Tensor:
        """A copy of the parameter's float32 value, from which the next step would start."""
        return masters.master_of(self, parameter)

    def sync_masters(self) -> None:
        """Makes every master equal to its weight, dropping what the weight does not hold."""
        masters.sync(self)

    def cast_(self, model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
        """`model.to(dtype)`, keeping the parameters' full precision in the masters."""
        arguments.check_own_model(model, self._parameters(), "cast_")
        masters.cast(self, model, dtype)
        self._edit_watch.start([p for p in self._parameters() if p.dtype == torch.float16])
        return model

    def export(self, model: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        """State dicts in float32 for the model and for the matching `torch.optim` optimizer."""
        arguments.check_own_model(model, self._parameters(), "export")
        return masters.fp32_weights(self, model), checkpoint.export(self)

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads ours or the original optimizer's, in this optimizer's formats, or else nothing."""
        checkpoint.load(self, state_dict)
