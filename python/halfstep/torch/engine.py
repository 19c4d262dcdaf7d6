"""A context of the C library on one device, with the plain data that its calls read and write."""

import ctypes
import functools
import os
import threading
from typing import TypeVar

import torch
from torch import Tensor

from halfstep import _native, _structs
from halfstep.plugin import CUDA_PLUGIN
from halfstep.torch.tensors import CPU

S = TypeVar("S", bound=ctypes.Structure)

BEFORE_CAPTURE = "a CUDA graph cannot capture an optimizer's first step. Run one before capturing."
_IMPORTED_BY = os.getpid()


@functools.cache
def _pytorch_team() -> int:
    """The address of GOMP_parallel in PyTorch's own OpenMP runtime, or 0 if it has none.

    Threads of our own would compete with PyTorch's while those spin after an operation.
    """
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _open_context(device: torch.device) -> _native.Context:
    if device.type == "cuda":
        return _native.Context(cuda_index=device.index, cuda_plugin=str(CUDA_PLUGIN))
    # OpenMP's team does not survive a fork.
    team = _pytorch_team() if os.getpid() == _IMPORTED_BY else 0
    return _native.Context(parallel=team, threads=min(torch.get_num_threads(), 1024))


class Board(ctypes.Structure):
    """The head of an engine's memory on its device. A report for each tensor follows it."""

    _fields_ = (
        ("progress", _structs.Progress),
        ("report", _structs.Report),
        ("totals", _structs.Totals),
        ("loss_scale", ctypes.c_float),  # that produced the gradients; 0 if none
        ("grad_scale", ctypes.c_float),  # that they still carry
        ("grad_factor", ctypes.c_float),
        ("found_overflow", ctypes.c_float),
    )


def read_struct(kind: type[S], memory: Tensor) -> S:
    """A copy of the struct at the start of `memory`, which waits for a GPU."""
    host = memory if memory.is_cpu else memory.cpu()
    return kind.from_buffer_copy(ctypes.string_at(host.data_ptr(), ctypes.sizeof(kind)))


def as_bytes(struct: ctypes.Structure) -> Tensor:
    return torch.frombuffer(bytearray(bytes(struct)), dtype=torch.uint8).clone()


def is_capturing(device: torch.device) -> bool:
    if device == CPU or device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Engine:
    def __init__(self, device: torch.device) -> None:
        if is_capturing(device):
            raise RuntimeError(BEFORE_CAPTURE)
        self.device = device
        self.cuda_index = device.index if device.type == "cuda" else -1
        self._context, self._process = _open_context(device), os.getpid()
        self.memory = self._zeros(0)

    def _zeros(self, tensor_count: int) -> Tensor:
        size = ctypes.sizeof(Board) + tensor_count * ctypes.sizeof(_structs.TensorReport)
        with torch.inference_mode(False):
            return torch.zeros(size, dtype=torch.uint8, device=self.device)

    def reserve(self, tensor_count: int) -> int:
        """Makes room for that many tensor reports, and returns their address."""
        head = ctypes.sizeof(Board)
        if self.memory.numel() < head + tensor_count * ctypes.sizeof(_structs.TensorReport):
            grown = self._zeros(tensor_count)
            grown[:head] = self.memory[:head]
            self.memory = grown
        return self.memory.data_ptr() + head

    def address(self, field: str) -> int:
        return int(self.memory.data_ptr() + getattr(Board, field).offset)

    def view(self, field: str, dtype: torch.dtype = torch.uint8) -> Tensor:
        place = getattr(Board, field)
        return self.memory[place.offset : place.offset + place.size].view(dtype)

    def put(self, field: str, value: Tensor | float) -> int:
        """Sets one of the board's floats without waiting for a GPU, and returns its address."""
        address = self.address(field)
        if self.cuda_index < 0:
            ctypes.c_float.from_address(address).value = float(value)
        elif isinstance(value, Tensor) and value.device != CPU:
            self.view(field, torch.float32).copy_(value.detach().reshape(1))
        else:
            self.view(field, torch.float32).fill_(float(value))
        return address

    def known_to_have_skipped(self) -> bool:
        """Whether the last decision was to skip. A GPU is not waited for."""
        if self.cuda_index >= 0:
            return False
        return bool(
            _structs.Report.from_address(self.address("report")).outcome != _structs.APPLIED
        )

    def stream(self) -> int:
        return 0 if self.cuda_index < 0 else int(torch.cuda.current_stream(self.device).cuda_stream)

    def call(self, function: int, *arguments: int) -> None:
        if self._process != os.getpid() and self.device == CPU:
            self._context, self._process = _open_context(CPU), os.getpid()
        self._context.call(function, torch.get_num_threads(), *arguments)

    def run(self, function: int, job: _structs.Job, *fields: str) -> None:
        """Calls the library with a job and the board's named fields, on the current stream."""
        job.stream = self.stream()
        self.call(function, ctypes.addressof(job), *map(self.address, fields))


class _SharedEngines(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Engine] = {}


_shared = _SharedEngines()


def shared_engine(device: torch.device) -> Engine:
    """This thread's engine for work that belongs to no optimizer."""
    if device not in _shared.by_device:
        _shared.by_device[device] = Engine(device)
    return _shared.by_device[device]


def has_kernels(device: torch.device) -> bool:
    # ROCm builds call their GPUs "cuda" too.
    return device == CPU or (device.type == "cuda" and torch.version.hip is None)
