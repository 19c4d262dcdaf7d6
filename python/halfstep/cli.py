"""The `halfstep` command."""

import argparse
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

import halfstep
from halfstep import _native, selftest
from halfstep.bench import command as bench
from halfstep.logs import command as doctor
from halfstep.plugin import CUDA_PLUGIN


def _usable_targets() -> list[str]:
    names = map(_native.usable_target, itertools.count())
    return [str(name) for name in itertools.takewhile(bool, names)]


def _cuda_status() -> str:
    if not CUDA_PLUGIN.exists():
        return "no plug-in in this build"
    try:
        _native.Context(cuda_index=0, cuda_plugin=str(CUDA_PLUGIN))
    except RuntimeError as error:
        return f"plug-in present, but {error}"
    return "ready; device 0 passed its self-test"


def _info(_: argparse.Namespace) -> int:
    context = _native.Context()
    try:
        torch_version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        torch_version = "not installed"
    print(f"version  {halfstep.__version__}")
    print(f"target   {context.target()} (usable: {', '.join(_usable_targets())})")
    print(f"threads  {context.threads()} (optimizers follow torch.get_num_threads())")
    print(f"cuda     {_cuda_status()}")
    print(f"torch    {torch_version}")
    return 0


def _selftest(_: argparse.Namespace) -> int:
    halfstep.target()  # refuses an unusable HALFSTEP_TARGET
    failed = False
    for target in _usable_targets():
        wrong = selftest.mismatches(target)
        failed |= bool(wrong)
        right = len(selftest.DIGESTS) - len(wrong)
        print(f"{target:9} {right} of {len(selftest.DIGESTS)} digests match", *wrong, sep="; ")
    if failed:
        print("FAILED. Set HALFSTEP_TARGET to a target that matches, and report this.")
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("halfstep", description="The mixed-precision optimizer step.")
    parser.add_argument("--version", action="version", version=halfstep.__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(
        name: str, summary: str, run: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    add("info", "show the version, the CPU target and the threads", _info)
    add("selftest", "check that this machine computes the recorded results", _selftest)
    bench.add_arguments(add("bench", "time the step beside PyTorch's", bench.run))
    doctor.add_arguments(add("doctor", "say from a training log why a run failed", doctor.run))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    parsed = parser.parse_args(arguments)
    try:
        status = int(parsed.run(parsed))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RuntimeError, MemoryError) as error:
        print(f"halfstep: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
