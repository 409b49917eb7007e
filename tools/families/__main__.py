"""Checks each model type of the installed Transformers on attnc, against its eager attention.

Each type runs on the CPU, in a worker process with limits on its memory and time. A run that
is stopped goes on from its --results. It exits with 1 if a type is WRONG.
"""

import argparse
import collections
import fnmatch
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint
ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("ATTNC_BUILD_DIR") or ROOT / "build")
sys.path[:1] = str(BUILD_DIR / "python"), str(ROOT / "tools")  # in place of this folder

import torch
import transformers

from families.models import Result, check

MEMORY_BYTES, CPU_SECONDS, BATCH = 4 << 30, 60, 50


def _work(names: list[str], answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for name in names:
        limit = int(time.process_time()) + CPU_SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (limit, resource.getrlimit(resource.RLIMIT_CPU)[1]))
        answer.send(check(name))


def check_apart(names: list[str]) -> Iterator[Result]:
    """A worker takes a batch of types. If it dies, another goes on after the one at fault."""
    context = multiprocessing.get_context("fork")  # which saves importing PyTorch each time
    while names:
        answers, answer = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(names[:BATCH], answer), daemon=True)
        worker.start()
        answer.close()
        for name in names[:BATCH]:
            names = names[1:]
            try:
                yield answers.recv()
            except EOFError:
                worker.join()
                if worker.exitcode in (-signal.SIGXCPU, -signal.SIGKILL):
                    yield Result(name, "not run", "it passed the limit on time or memory")
                else:
                    yield Result(name, "WRONG", f"it crashed, with status {worker.exitcode}")
                break
        worker.join()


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

    with options.results.open("a+") as file:
        file.seek(0)
        known = {x.model_type: x for x in (Result(**json.loads(line)) for line in file)}
        fresh = check_apart([name for name in names if name not in known])
        for name in names:
            if name not in known:
                known[name] = next(fresh)
                print(json.dumps(known[name]._asdict()), file=file, flush=True)
            print(f"{name:32} {known[name].verdict:16} {known[name].note}", flush=True)
    summarize([known[name] for name in names])
    return any(known[name].verdict == "WRONG" for name in names)


if __name__ == "__main__":
    sys.exit(main())
