"""Names the index that made a result NaN, by running again with one check at a time."""

from collections.abc import Callable, Iterable, Sequence

import torch

from attnc._errors import InvalidArgumentError
from attnc._ir.faults import suspects
from attnc.torch._eager.checking import is_capturing
from attnc.torch._trace.program import Program

Results = Sequence[torch.Tensor]


def blame(program: Program, results: Results, again: Callable[[], Results]) -> None:
    """Waits for `results`, and raises if a check spoiled them. `again` traces and runs anew."""
    if is_capturing(results[0]) or results[0].is_meta or not program.checks:
        return
    if not any(x.isnan().any() for x in results):
        return
    device = results[0].device

    def spoiled(numbers: Iterable[int]) -> list[torch.Tensor]:
        token = suspects.set(frozenset(numbers))
        try:
            with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
                return [x.isnan() for x in again()]
        finally:
            suspects.reset(token)

    anyway = spoiled(())
    for number, (_, place, _, what, remedy) in program.checks.items():
        fault = what if remedy else f"an index is beyond {what}"
        remedy = remedy or "clamp the index, make the table larger, or hide the scores that use it"
        for ours, others in zip(spoiled([number]), anyway, strict=True):
            if len(found := (ours & ~others).nonzero()):
                raise InvalidArgumentError(
                    f"{place.file}:{place.line}: {place.op}: {fault}, so the result is NaN at "
                    f"{found[0].tolist()}; {remedy}"
                )
