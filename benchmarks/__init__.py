"""The benchmarks share their models and steps with the tests, which bound the same figures."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
