"""Times contenders in turn within each round, so that a machine's drift touches all alike."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import halfstep
from halfstep.bench.contenders import Case, Step, cases

# Rectified rules take their usual path from the sixth step.
_WARM_UP = 6


def median_seconds(steps: Sequence[Step], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(_WARM_UP + rounds):
        for step, series in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            series.append(time.perf_counter() - start)
    return [statistics.median(series[_WARM_UP:]) for series in times]


@dataclass(frozen=True)
class Timing:
    """Median seconds."""

    case: Case
    ours: float
    peers: dict[str, float]
    limit: float


def _time_case(case: Case, rounds: int) -> Timing:
    size = sum(map(math.prod, case.shapes))
    steps = [case.ours(case.shapes), *(peer(case.shapes) for peer in case.peers.values())]
    # As many bytes as the step moves, each read and written once.
    stream = torch.ones(int(case.traffic * size / 8))
    ours, *theirs, limit = median_seconds([*steps, stream.neg_], rounds)
    return Timing(case, ours, dict(zip(case.peers, theirs, strict=True)), limit)


def _print_timing(timing: Timing) -> None:
    case, ours = timing.case, timing.ours
    line = f"{case.name:24}{ours * 1e3:9.2f} ms" + (
        f"{timing.limit / ours:9.0%}" if case.traffic else " " * 9
    )
    for name, seconds in timing.peers.items():
        print(f"{line:45}{seconds / ours:8.2f}x  {name}, {seconds * 1e3:.2f} ms", flush=True)
        line = ""
    if line:
        print(line, flush=True)


def compare(size: int, threads: int | None, rounds: int, only: str, packages: bool) -> list[Timing]:
    """Prints each case as it is done."""
    everything = cases(size, packages)
    chosen = [case for case in everything if only.lower() in case.name.lower()]
    if not chosen:
        names = "; ".join(case.name for case in everything)
        raise RuntimeError(f"no case's name contains {only!r}. They are: {names}.")
    if threads is not None:
        torch.set_num_threads(threads)
    print(
        f"halfstep {halfstep.__version__} on {halfstep.target()}, PyTorch {torch.__version__}, "
        f"{torch.get_num_threads()} threads, {size:,} parameters, median of {rounds} rounds\n"
    )
    print(f"{'case':24}{'halfstep':>12}{'of limit':>9}{'speed-up':>9}  over")
    timings = []
    for case in chosen:
        timings.append(_time_case(case, rounds))
        _print_timing(timings[-1])
    print("\nThe limit is the time that PyTorch takes to stream the step's bytes in place.")
    return timings
