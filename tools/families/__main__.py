"""Checks each model type of the installed Transformers on attnc, against its eager attention.

Each type runs on the CPU, in a worker process with limits on its memory and time. A run that
is stopped goes on from its --results. It exits with 1 if a type is WRONG.
"""

import argparse
import collections
import fnmatch
import gc
import os
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint
ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("ATTNC_BUILD_DIR") or ROOT / "build")
sys.path[:1] = str(BUILD_DIR / "python"), str(ROOT / "tools")  # in place of this folder

import torch
import transformers

from families.models import Result, check
from families.workers import check_all


def summarize(results: list[Result]) -> None:
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}")
    for verdict, count in collections.Counter(x.verdict for x in results).most_common():
        print(f"{count:5} {verdict}")
    reached = {layer for x in results for layer in x.reached}
    unreached = sorted({layer for x in results for layer in x.unreached} - reached)
    print(f"{sum(x.calls for x in results)} calls of attnc, from {len(reached)} classes of layer")
    print(f"{len(unreached)} classes in the models that match weren't reached:", *unreached)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["*"], help="patterns, such as 'gemma*'")
    parser.add_argument("--results", type=Path, default=Path(os.devnull), help="a JSON Lines file")
    options = parser.parse_args()
    names = sorted(transformers.CONFIG_MAPPING.keys())
    names = [x for x in names if any(fnmatch.fnmatch(x, pattern) for pattern in options.types)]
    if not names:
        parser.error(f"no model type matches {' or '.join(options.types)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()  # or each worker's collector would copy every page

    results = check_all(check, Result, names, options.results)
    summarize(results)
    return any(x.verdict == "WRONG" for x in results)


if __name__ == "__main__":
    sys.exit(main())
