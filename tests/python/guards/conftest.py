"""Refusals and safeguards that the tests of each feature do not reach. They share its helpers."""

import runpy
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS / area) for area in ("optim", "distributed", "gpu")]

gpu = runpy.run_path(str(TESTS / "gpu/conftest.py"))["gpu"]
