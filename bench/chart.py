"""Runs `halfstep bench --peers`, and draws its times as the README's chart.

Needs matplotlib, deepspeed and adabelief-pytorch.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import halfstep
from halfstep.bench.measure import Timing, compare

OURS, THEIRS = "#1f6feb", "#afb8c1"


def draw(timings: list[Timing], rounds: int) -> Figure:
    """Each job's bars are relative to its slowest contender, since the jobs differ in size."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    row, middles = 0.0, []
    for timing in timings:
        bars = {"halfstep": timing.ours} | timing.peers
        middles.append(row + (len(bars) - 1) / 2)
        for name, seconds in bars.items():
            length, ours = seconds / max(bars.values()), name == "halfstep"
            axes.barh(row, length, 0.9, color=OURS if ours else THEIRS)
            label = f" {name}, {seconds * 1e3:.3g} ms"
            label += "" if ours else f" ({seconds / timing.ours:.1f}\N{MULTIPLICATION SIGN})"
            axes.text(length, row, label, va="center", size=9, color=OURS if ours else "black")
            row += 1
        row += 0.7
    axes.set_yticks(middles, [timing.case.name for timing in timings])
    axes.set(xticks=[], xlim=(0, 1.75), ylim=(row - 1, -0.8))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle(
        "Time of an optimizer step; shorter is better\n"
        f"{halfstep.target()}, {torch.get_num_threads()} threads, "
        f"PyTorch {torch.__version__.split('+')[0]}, median of {rounds} rounds",
        size=10,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="to write, such as docs/speed.png")
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    timings = compare(2**26, None, arguments.rounds, "", packages=True)
    draw(timings, arguments.rounds).savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
