"""Puts the attention layers of the installed packages through torch.compile(backend="attnc").

Each runs on the CPU, small and with random weights, and its output and gradients are held to eager
PyTorch's. A run that is stopped goes on from its --results. It exits with 1 if a layer is WRONG.
"""

import argparse
import collections
import fnmatch
import gc
import importlib
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint
ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("ATTNC_BUILD_DIR") or ROOT / "build")
sys.path[:1] = str(BUILD_DIR / "python"), str(ROOT / "tools")  # in place of this folder

import torch

from attentions.layers import Build, Result, check
from families.workers import check_all

PACKAGES = "transformers", "timm", "diffusers", "x_transformers"


def summarize(results: list[Result]) -> None:
    print(f"\ntorch {torch.__version__}")
    for package in PACKAGES:
        own = [x.verdict for x in results if x.name.startswith(f"{package}/")]
        if counts := [f"{n} {verdict}" for verdict, n in collections.Counter(own).most_common()]:
            print(f"{package} {importlib.metadata.version(package)}: {', '.join(counts)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=["*"], help="patterns, such as 'timm/*'")
    parser.add_argument("--results", type=Path, default=Path(os.devnull), help="a JSON Lines file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    builds: dict[str, Build] = {}
    for package in PACKAGES:
        if not any(fnmatch.fnmatch(package, x.partition("/")[0]) for x in options.layers):
            continue
        if not importlib.util.find_spec(package):
            print(f"{package} isn't installed")
            continue
        found = importlib.import_module(f"attentions.of_{package}").layers()
        builds |= {f"{package}/{name}": build for name, build in found.items()}
    names = [x for x in builds if any(fnmatch.fnmatch(x, pattern) for pattern in options.layers)]
    if not names:
        parser.error(f"no layer matches {' or '.join(options.layers)}")
    gc.freeze()  # or each worker's collector would copy every page
    results = check_all(lambda name: check(name, builds[name]), Result, names, options.results)
    summarize(results)
    return any(x.verdict == "WRONG" for x in results)


if __name__ == "__main__":
    sys.exit(main())
