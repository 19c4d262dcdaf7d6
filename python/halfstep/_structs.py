"""The structs and constants of halfstep.h, which documents them."""

from ctypes import (
    Structure,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any

# What Context.call can call.
STEP, CHECK, SCAN, DECIDE, UPDATE, ADVANCE_SCALER, READ, WRITE = range(8)

FP32, FP16, BF16 = range(3)
MASTER_FORMATS = {"auto": -1, "fp32": 0, "split": 1, "stochastic": 2}
MOMENT_FORMATS = {"fp32": 0, "bf16": 1, "int8": 2}
INT8_BLOCK = 128
PART_WEIGHT = 3
TENSOR_REPLICA = 1
NO_CHECK, HOLD_SCALER = 1, 2
APPLIED, SKIPPED_NONFINITE, SKIPPED_UNSCALING, SKIPPED_TOO_LARGE = range(1, 5)

(
    MAXIMIZE,
    DECOUPLED_DECAY,
    FIXED_DECAY,
    AMSGRAD,
    NO_BIAS_CORRECTION,
    EPS_BEFORE_CORRECTION,
    RECTIFY,
    DEGENERATE_TO_SGD,
    NESTEROV,
) = (1 << bit for bit in range(9))


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Tensor(Structure):
    _fields_ = _fields(
        (c_char_p, "name"),
        (c_uint64, "size"),
        (c_int, "weight_type grad_type master_format moment_format"),
        (c_void_p, "weight grad master"),
        (c_void_p * 3, "moments moment_scales"),
        (c_void_p, "steps"),
        (c_uint64, "noise_id first_index flags"),
    )


class Group(Structure):
    _fields_ = _fields(
        (c_char_p, "rule"),
        (c_uint64, "options"),
        (c_double, "lr beta1 beta2 eps weight_decay momentum dampening"),
        (c_void_p, "device_lr tensors"),
        (c_size_t, "tensor_count"),
    )


class Scaler(Structure):
    _fields_ = _fields(
        (c_float, "scale"),
        (c_int32, "pending"),
        (c_double, "pending_factor"),
        (c_int64, "clean_steps tolerated_overflows"),
        (c_double, "growth_factor backoff_factor"),
        (c_int64, "growth_interval hysteresis"),
        (c_double, "min_scale max_scale"),
        (c_uint64 * 6, "reserved"),
    )


class Progress(Structure):
    _fields_ = _fields(
        (c_int64, "applied skipped consecutive_skips collapsed_at"), (c_uint64 * 4, "reserved")
    )


class Totals(Structure):
    _fields_ = _fields((c_double, "sum_of_squares largest"), (c_double * 2, "reserved"))


class Report(Structure):
    _fields_ = _fields(
        (c_int, "outcome"),
        (c_float, "multiplier"),
        (c_double, "grad_norm clip_factor grad_factor loss_scale next_loss_scale"),
        (c_int64, "attempt consecutive_skips"),
        (c_int32, "collapsed at_floor"),
        (c_uint64, "saturated"),
        (c_uint64 * 6, "reserved"),
    )


class TensorReport(Structure):
    _fields_ = _fields((c_uint64, "saturated"), (c_float, "largest_grad"), (c_uint32, "reserved"))


class Job(Structure):
    _fields_ = _fields(
        (c_size_t, "struct_size group_size tensor_size"),
        (c_void_p, "groups"),
        (c_size_t, "group_count"),
        (c_double, "max_grad_norm clip_eps grad_factor"),
        (c_int64, "max_consecutive_skips"),
        (c_uint64, "seed flags"),
        (c_void_p, "stream progress scaler loss_scale device_grad_factor found_overflow"),
        (c_void_p, "tensor_reports"),
    )


def to_plain(struct: Structure) -> dict[str, Any]:
    """The struct's numbers by name, for a checkpoint."""
    names = (field[0] for field in struct._fields_)
    return {name: getattr(struct, name) for name in names if name != "reserved"}


def new_job() -> Job:
    """As halfstep_job_of."""
    sizes = (sizeof(kind) for kind in (Job, Group, Tensor))
    return Job(*sizes, clip_eps=1e-6, grad_factor=1.0, max_consecutive_skips=50)
