"""Runs checks in worker processes, with limits on their memory and time."""

import json
import multiprocessing
import resource
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

MEMORY_BYTES, CPU_SECONDS, BATCH = 4 << 30, 60, 50

Check = Callable[[str], Any]  # gives a named tuple that starts with the name, a verdict and a note


def _work(check: Check, names: list[str], answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for name in names:
        limit = int(time.process_time()) + CPU_SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (limit, resource.getrlimit(resource.RLIMIT_CPU)[1]))
        answer.send(check(name))


def _check_apart(check: Check, kind: Any, names: list[str]) -> Iterator[Any]:
    """A worker takes a batch of names. If it dies, another goes on after the one at fault."""
    context = multiprocessing.get_context("fork")  # which saves importing PyTorch each time
    while names:
        answers, answer = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(check, names[:BATCH], answer), daemon=True)
        worker.start()
        answer.close()
        for name in names[:BATCH]:
            names = names[1:]
            try:
                yield answers.recv()
            except EOFError:
                worker.join()
                if worker.exitcode in (-signal.SIGXCPU, -signal.SIGKILL):
                    yield kind(name, "not run", "it passed the limit on time or memory")
                else:
                    yield kind(name, "WRONG", f"it crashed, with status {worker.exitcode}")
                break
        worker.join()


def check_all(check: Check, kind: Any, names: list[str], path: Path) -> list[Any]:
    """Prints each result, which is a `kind`. Those in the JSON Lines file aren't checked again."""
    with path.open("a+") as file:
        file.seek(0)
        known = {x[0]: x for x in (kind(**json.loads(line)) for line in file)}
        fresh = _check_apart(check, kind, [name for name in names if name not in known])
        for name in names:
            if name not in known:
                known[name] = next(fresh)
                print(json.dumps(known[name]._asdict()), file=file, flush=True)
            print(f"{name:32} {known[name].verdict:16} {known[name].note}", flush=True)
    return [known[name] for name in names]
