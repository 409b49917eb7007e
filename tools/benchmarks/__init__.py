"""The benchmarks behind `tools/bench.py`. They measure the attnc in the build folder."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("ATTNC_BUILD_DIR") or ROOT / "build")

sys.path.insert(0, str(BUILD_DIR / "python"))
