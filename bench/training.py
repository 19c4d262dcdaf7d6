"""The time of a whole training step of GPT-2 (124M) in bf16: forward, backward and optimizer.

Every contender keeps fp32 precision in its weights, clips to a norm of 1, and uses AdamW. They take
turns within each round. Needs transformers, about 12 GB, and a CPU with bf16 instructions.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import halfstep
import halfstep.torch as hs

LR = 1e-4
WARM_UP = 2
LONGEST_ROW = 128


@dataclass(frozen=True)
class Run:
    model: torch.nn.Module
    optimize: Callable[[], object]


def keep_freed_memory() -> None:
    """As a caching allocator does. Otherwise page faults take much of every contender's time."""
    trim_threshold, mmap_max = -1, -4  # glibc's malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)


def gpt2(dtype: torch.dtype) -> torch.nn.Module:
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = GPT2LMHeadModel(config).to(dtype)
    model.loss_type = "ForCausalLM"
    return model


def with_pytorch(dtype: torch.dtype) -> Run:
    model = gpt2(dtype)
    weights = list(model.parameters())
    masters = weights if dtype == torch.float32 else [p.detach().float() for p in weights]
    master_grads = [] if masters is weights else [torch.empty_like(p) for p in masters]
    for master, grad in zip(masters, master_grads, strict=False):
        master.grad = grad
    opt = torch.optim.AdamW(masters, LR, fused=True)

    @torch.no_grad()
    def optimize() -> None:
        if master_grads:
            torch._foreach_copy_(master_grads, [p.grad for p in weights])
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        opt.step()
        if master_grads:
            torch._foreach_copy_(weights, masters)

    return Run(model, optimize)


def with_halfstep(dtype: torch.dtype, moments: str = "fp32") -> Run:
    model = gpt2(dtype)
    opt = hs.AdamW(model.parameters(), LR, max_grad_norm=1.0, moments=moments, scaler=None)
    return Run(model, opt.step)


def seconds_of(run: Run, rows: torch.Tensor) -> tuple[float, float]:
    """The whole step's, and the optimizer's part of them."""
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16, run.model.dtype == torch.float32):
        loss = run.model(rows, labels=rows).loss
    loss.backward()
    before = time.perf_counter()
    run.optimize()
    optimizing = time.perf_counter() - before
    run.model.zero_grad()
    return time.perf_counter() - start, optimizing


def compare(runs: dict[str, Run], tokens: int, rounds: int) -> None:
    length = min(tokens, LONGEST_ROW)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for _ in range(WARM_UP + rounds):
        rows = torch.randint(GPT2Config().vocab_size, (tokens // length, length))
        for name, run in runs.items():
            times[name].append(seconds_of(run, rows))
    medians = {
        name: [statistics.median(part) for part in zip(*series[WARM_UP:], strict=True)]
        for name, series in times.items()
    }
    baseline = min(whole for name, (whole, _) in medians.items() if name.startswith("PyTorch"))
    print(f"\n{f'{rows.numel()} tokens a step':36}{'whole':>10}{'optimizer':>11}{'speed-up':>10}")
    for name, (whole, optimizing) in medians.items():
        print(f"{name:36}{whole * 1e3:7.0f} ms{optimizing * 1e3:8.0f} ms{baseline / whole:9.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    keep_freed_memory()
    runs = {
        "PyTorch, bf16 with fp32 masters": with_pytorch(torch.bfloat16),
        "PyTorch, fp32 under autocast": with_pytorch(torch.float32),
        "halfstep, bf16": with_halfstep(torch.bfloat16),
        "halfstep, bf16, int8 moments": with_halfstep(torch.bfloat16, "int8"),
    }
    print(f"{halfstep.target()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    print("The speed-up is of the whole step, over the faster of PyTorch's two.")
    for tokens in arguments.tokens:
        compare(runs, tokens, arguments.rounds)


if __name__ == "__main__":
    main()
