"""Parameter groups: translating their settings for the library, which judges them."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from halfstep import _native, _structs
from halfstep._structs import new_job
from halfstep.torch.arguments import tensors_in, warn_of_misspelt_keys
from halfstep.torch.engine import shared_engine
from halfstep.torch.roster import label_of
from halfstep.torch.state import wanted_master
from halfstep.torch.tensors import CPU, check_usable

if TYPE_CHECKING:
    from halfstep.torch.optimizer import Optimizer

_NUMBERS = ("eps", "weight_decay", "momentum", "dampening")


@dataclass
class Settings:
    """One group's, as the library takes them."""

    group: _structs.Group  # without its tensors
    master: str
    moment_names: tuple[str, ...]
    device_lr: Tensor | None = None  # in place of the group's, to be read on a GPU


def with_listed_params(group: dict[str, Any], index: int) -> dict[str, Any]:
    """Also takes the names off named parameters, as PyTorch itself does from 2.6 on."""
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f'group {index} must be a dict with "params": module.parameters().')
    if isinstance(group["params"], Tensor | set):  # PyTorch takes the one and explains the other
        return group
    params = group["params"] = tensors_in(group["params"], f'group {index}: "params"')
    if params and all(isinstance(p, tuple) and len(p) == 2 for p in params):
        group["param_names"], group["params"] = map(list, zip(*params, strict=True))
    return group


def _number(value: Any, key: str, index: int) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"group {index}: {key} is {value!r}. It must be one number.") from None


def settings_of(opt: "Optimizer", group: Mapping[str, Any], index: int) -> Settings:
    for key, choices in (("master", _structs.MASTER_FORMATS), ("moments", _structs.MOMENT_FORMATS)):
        if group[key] not in choices:
            raise ValueError(
                f"group {index}: {key} is {group[key]!r}. Choose from {list(choices)}."
            )
    if group.get("differentiable"):
        raise ValueError(
            f"group {index}: differentiable=True is not supported, since autograd cannot follow a "
            "step in C. Use torch.optim for this."
        )
    described = _structs.Group(rule=opt._rule.encode())
    for option, (key, on) in opt._flags.items():
        if bool(group[key]) == on:
            described.options |= option
    for key in _NUMBERS:
        if key in opt.defaults:
            setattr(described, key, _number(group[key], key, index))
    if "betas" in opt.defaults:
        if not hasattr(group["betas"], "__len__") or len(group["betas"]) != 2:
            raise ValueError(f"group {index}: betas is {group['betas']!r}. It must be two numbers.")
        described.beta1, described.beta2 = (
            _number(beta, "a beta", index) for beta in group["betas"]
        )
    names = opt._moment_names[: _native.moment_count(ctypes.addressof(described))]
    settings, lr = Settings(described, group["master"], names), group["lr"]
    if isinstance(lr, Tensor) and lr.is_cuda and lr.numel() == 1:
        settings.device_lr = lr.detach() if opt._lr_factor == 1 else lr.detach() * opt._lr_factor
    else:
        described.lr = _number(lr, "lr", index) * opt._lr_factor
    return settings


def check_settings(opt: "Optimizer", group: Mapping[str, Any], index: int) -> None:
    # The library names a group by its place, so this one is put at its own.
    groups = (_structs.Group * (index + 1))(*[_structs.Group(rule=b"sgd")] * index)
    groups[index] = settings_of(opt, group, index).group
    engine, job = shared_engine(CPU), new_job()
    job.groups, job.group_count = ctypes.addressof(groups), len(groups)
    job.progress = engine.address("progress")
    engine.run(_structs.CHECK, job)


def check_group(opt: "Optimizer", group: Mapping[str, Any], index: int) -> None:
    check_settings(opt, group, index)
    # ZeroRedundancyOptimizer copies the constructor's keywords into every group.
    shared = {
        "max_grad_norm": opt.max_grad_norm,
        "scaler": opt.scaler,
        "check_finite": opt.check_finite,
        "offload": opt._offload,
        "max_consecutive_skips": opt.max_consecutive_skips,
        "seed": opt._seed,
    }
    warn_of_misspelt_keys(group, [*opt.defaults, *shared], index)
    for key, value in shared.items():
        if group.get(key, value) not in (value, "auto"):
            raise ValueError(
                f"group {index}: {key} belongs to the whole optimizer. Pass it to the constructor."
            )
    for i, parameter in enumerate(group["params"]):
        # Quantised models list frozen integer weights among their parameters.
        if parameter.requires_grad:
            check_usable(parameter, label_of(group, index, i), "parameter")
            wanted_master(group["master"], parameter, label_of(group, index, i))
    if index == 0 and group["params"] and not any(p.is_floating_point() for p in group["params"]):
        check_usable(group["params"][0], label_of(group, index, 0), "parameter")
