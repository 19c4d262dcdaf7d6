"""The float32 values behind 16-bit weights: reading, keeping and exporting them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from halfstep.torch.batch import state_device
from halfstep.torch.dtensors import like_parameter
from halfstep.torch.state import (
    MASTER_KEYS,
    Formats,
    conformed,
    read_weight,
    split_weight,
    wanted_master,
)
from halfstep.torch.tensors import TYPES, check_usable, local

if TYPE_CHECKING:
    from halfstep.torch.optimizer import Optimizer


def _value(opt: "Optimizer", parameter: Tensor, label: str) -> Tensor:
    check_usable(parameter, label, "parameter")
    weight = local(parameter)
    values = read_weight(weight, opt.state.get(parameter, {}), label)
    return like_parameter(values.to(weight.device), parameter)


def master_of(opt: "Optimizer", parameter: Tensor) -> Tensor:
    if parameter not in opt.state and not any(parameter is p for p in opt._parameters()):
        raise ValueError(
            "this is not one of the optimizer's parameters. Pass the parameter itself, such as "
            "layer.weight or model.get_parameter(name), and not its .data."
        )
    return _value(opt, parameter, "the parameter")


def sync(opt: "Optimizer") -> None:
    for state in opt.state.values():
        for key in MASTER_KEYS.values():
            if key in state:
                state[key].zero_()


@torch.no_grad()
def cast(opt: "Optimizer", model: torch.nn.Module, dtype: torch.dtype) -> None:
    if dtype not in TYPES:
        raise TypeError(
            f"dtype is {dtype!r}. Choose torch.float32, torch.float16 or torch.bfloat16."
        )
    roster, in_model = opt._roster(), {id(p) for p in model.parameters()}
    settings = [opt._settings(group, i) for i, group in enumerate(opt.param_groups)]
    planned = []
    for i, parameter in enumerate(roster.parameters):
        if id(parameter) in in_model and parameter.dtype in TYPES:
            s, label, weight = settings[roster.group_of[i]], roster.labels[i], local(parameter)
            master = wanted_master(s.master, torch.empty(0, dtype=dtype), label)
            device = state_device(weight, opt._offload, label)
            formats = Formats(label, master, roster.moments(i), s.moment_names, device)
            planned.append(
                (parameter, formats, read_weight(weight, opt.state.get(parameter, {}), label))
            )

    model.to(dtype)
    for parameter, formats, values in planned:
        weight, state = local(parameter), dict(opt.state.get(parameter, {}))
        for key in MASTER_KEYS.values():
            state.pop(key, None)
        if formats.master is not None and parameter.requires_grad:
            values, state[MASTER_KEYS[formats.master]] = split_weight(values, dtype, formats.master)
        weight.copy_(values)
        if state:
            opt.state[parameter] = conformed(weight, state, formats)


def fp32_weights(opt: "Optimizer", model: torch.nn.Module) -> dict[str, Any]:
    weights = model.state_dict(keep_vars=True)
    widened: dict[int, Tensor] = {}  # so that tied weights stay tied
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            continue
        if id(value) not in widened:
            if value.dtype in (torch.float16, torch.bfloat16):
                widened[id(value)] = (
                    _value(opt, value, f'"{name}"')
                    if value in opt.state
                    else value.detach().float()
                )
            else:
                widened[id(value)] = value.detach().clone()
        weights[name] = widened[id(value)]
    return weights
