"""Checks that includes point one way, and that intrinsics stay in src/lanes.

Usage: layers.py [ROOT]
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

PUBLIC = "include"
SHARED = {PUBLIC, "src/lanes", "src/formats", "src/rules", "src/kernel"}

# What each folder may include, beside its own files. docs/architecture.md gives the same order.
MAY_INCLUDE: dict[str, set[str]] = {
    PUBLIC: set(),
    "src/lanes": set(),
    "src/formats": {PUBLIC, "src/lanes"},
    "src/rules": {PUBLIC, "src/lanes"},
    "src/kernel": SHARED,
    "src/cpu": SHARED,
    "src/cuda": SHARED,
    "src/step": SHARED | {"src/cpu", "src/cuda/plugin_api.h"},
    "src/diagnosis": {PUBLIC, "src/step", "src/cpu/float_mode.h"},
    "src/init": {PUBLIC, "src/step", "src/cpu/float_mode.h"},
    "python": {PUBLIC},
    "examples": {PUBLIC},
    "bench": {PUBLIC, "src/cpu/pool.h"},  # measures memory with the threads that a step uses
}

INCLUDE = re.compile(r'\s*#\s*include\s*[<"](.+?)[>"]')
COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|/\*.*?\*/|//[^\n]*', re.DOTALL)
INTRINSIC = re.compile(
    r"""\b(
        \w*intrin\.h | arm_\w+\.h | cuda_(fp|bf)\d+\.h
      | _mm\d*_\w+ | _MM_\w+ | __m(64|128|256|512|mask)\w*                         # x86
      | __builtin_(ia32|neon|aarch64)_\w+
      | v[a-z0-9]+(_\w+)?_(bf|[fsup])(8|16|32|64) | (u?int|b?float|poly)\d+x\d+\w*_t  # Arm
      | __(half|nv_bfloat|shfl|ballot)\w* | __\w+_(r[nzud]|as_\w+) | __(ld|st)[a-z]{1,2}  # CUDA
    )\b""",
    re.VERBOSE,
)


def within(path: str, places: set[str]) -> bool:
    return any(path == place or path.startswith(f"{place}/") for place in places)


def code_of(source: Path) -> list[str]:
    """Its lines, without comments."""
    return COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), source.read_text()).split("\n")


def included(root: Path, source: Path, line: str) -> str | None:
    """The project's file that this line includes, if any."""
    if named := INCLUDE.match(line):
        for folder in (source.parent, root / "src", root / PUBLIC):
            if (folder / named[1]).is_file():
                return (folder / named[1]).resolve().relative_to(root).as_posix()
    return None


def violations(root: Path, source: Path) -> Iterator[str]:
    path = source.relative_to(root).as_posix()
    layer = next((folder for folder in MAY_INCLUDE if within(path, {folder})), None)
    if layer is None:
        yield f"{path}: its folder has no place in MAY_INCLUDE of scripts/layers.py"
        return
    for number, line in enumerate(code_of(source), 1):
        target = included(root, source, line)
        if target and not within(target, MAY_INCLUDE[layer] | {layer}):
            yield f"{path}:{number}: {layer} may not include {target}"
        if layer != "src/lanes" and (found := INTRINSIC.search(line)):
            yield f"{path}:{number}: {found[0]} belongs in src/lanes"


def main(root: Path) -> int:
    tops = {folder.split("/")[0] for folder in MAY_INCLUDE}
    files = sorted(file for top in tops for file in (root / top).rglob("*"))
    sources = [file for file in files if file.suffix in {".c", ".h", ".cpp", ".cu", ".cuh"}]
    found = [problem for source in sources for problem in violations(root, source)]
    print(*found, f"layers: {len(found)} violations in {len(sources)} files", sep="\n")
    return 1 if found or not sources else 0


if __name__ == "__main__":
    sys.exit(main(Path(*sys.argv[1:]).resolve()))
