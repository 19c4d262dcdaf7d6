"""scripts/layers.py, on small trees with one planted line."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/layers.py"
FOLDERS = ["lanes", "formats", "rules", "kernel", "cpu", "cuda", "step"]


def check(root, path, text):
    files = {f"src/{folder}/a.h": "" for folder in FOLDERS} | {"include/halfstep.h": "", path: text}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("src/formats/b.h", '#include "rules/a.h"'),
        ("src/rules/b.h", '#include "../formats/a.h"'),
        ("src/kernel/b.h", "#  include <cpu/a.h>"),
        ("src/cuda/b.cu", '#include "cpu/a.h"'),
        ("src/cpu/b.c", '#include "step/a.h"'),
        ("src/step/b.c", '#include "cuda/a.h"'),
        ("src/lanes/b.h", '#include "halfstep.h"'),
        ("python/binding/b.c", '#include "step/a.h"'),
        ("src/cpu/b.c", "#include <immintrin.h>"),
        ("src/cpu/b.c", "#include <arm_neon.h>"),
        ("src/rules/b.h", "x = _mm256_sqrt_ps(x);"),
        ("src/rules/b.h", "__m512i x;"),
        ("src/formats/b.h", "x = vcvt_f32_f16(y);"),
        ("src/formats/b.h", "float32x4_t x;"),
        ("src/cuda/b.h", "x = __fadd_rn(x, y);"),
        ("examples/b.c", "__builtin_ia32_pause();"),
    ],
)
def test_a_planted_violation_fails_with_its_line(tmp_path, path, line):
    result = check(tmp_path, path, f"/* two\n * lines */\n{line}\n")
    assert result.returncode == 1
    assert f"{path}:3: " in result.stdout


def test_a_new_folder_needs_a_place_in_the_order(tmp_path):
    result = check(tmp_path, "src/extra/b.c", "")
    assert result.returncode == 1
    assert "no place" in result.stdout


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("src/kernel/b.h", '#include "rules/a.h"\n#include "formats/a.h"\n#include <math.h>'),
        ("src/lanes/b.h", "#include <immintrin.h>\n__m256 x;"),
        ("src/cpu/b.c", '/* _mm_pause\n#include "step/a.h" */'),
    ],
)
def test_what_is_in_its_place_passes(tmp_path, path, text):
    assert check(tmp_path, path, text).returncode == 0
