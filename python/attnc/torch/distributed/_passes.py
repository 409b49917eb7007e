"""The two trips round the ring. Queries stay, and keys and values move on at each step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._errors import UnsupportedError
from attnc.torch._merge import merge_attention
from attnc.torch.distributed._chunks import ChunkAttention
from attnc.torch.distributed._peers import Peers

Step = dict[
    tuple[int, int], ChunkAttention
]  # by the chunk of our queries, and that of the visiting keys


class Plan(NamedTuple):
    peers: Peers
    chunks: int  # on each rank
    steps: list[Step]  # step n has the keys of the rank n places back

    def chunk(self, tensor: Tensor, n: int) -> Tensor:
        length = tensor.shape[2] // self.chunks
        return tensor.narrow(2, n * length, length)

    def operands(self, tensors: Sequence[Tensor], ours: int, theirs: int) -> list[Tensor]:
        """The chunks of a query, a key and a value, or of their gradients."""
        return [self.chunk(*pair) for pair in zip(tensors, (ours, theirs, theirs), strict=True)]

    def visits(self, key: Tensor, value: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
        """Each step with its keys and values, while the next step's are on their way."""
        visiting = [key.contiguous(), value.contiguous()]
        for step in self.steps[:-1]:
            transfer = self.peers.pass_on(visiting)
            yield step, visiting
            visiting = transfer.wait()
        yield self.steps[-1], visiting


def _forward(plan: Plan, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    query, key, value, *tables = inputs
    merged: dict[int, tuple[Tensor, Tensor]] = {}  # float32, with the tokens before the heads
    for step, visiting in plan.visits(key, value):
        for (ours, theirs), attention in step.items():
            part, lse = attention.run(plan.operands((query, *visiting), ours, theirs), tables)
            result = part.transpose(1, 2), lse
            if ours in merged:
                result = merge_attention(*zip(merged[ours], result, strict=True))
            merged[ours] = result
    lse = torch.cat([merged[n][1] for n in range(plan.chunks)], 2)
    order = (0, 2, 1, 3) if query.stride(1) < query.stride(2) else (0, 1, 2, 3)
    shape = *lse.shape, value.shape[3]
    out = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    for n, (part, _) in merged.items():
        plan.chunk(out, n).copy_(part.transpose(1, 2))
    return out, lse


def _zeros(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _backward(
    plan: Plan, inputs: Sequence[Tensor], needed: Sequence[bool], rows: Sequence[Tensor]
) -> list[Tensor | None]:
    """`rows` are d_out, the LSE and delta. The sums for keys and values follow them a step late."""
    query, key, value, *tables = inputs
    sums = {n: _zeros(tensor) for n, tensor in enumerate(inputs) if needed[n]}
    moving = [n for n in (1, 2) if needed[n]]
    transfer = None
    for step, visiting in plan.visits(key, value):
        terms = []
        for (ours, theirs), attention in step.items():
            operands = plan.operands((query, *visiting), ours, theirs)
            found = attention.gradients(
                (*operands, *tables), needed, *(plan.chunk(x, ours) for x in rows)
            )
            for n, term in enumerate(found):
                if term is not None and n in moving:
                    terms.append((n, theirs, term))
                elif term is not None:
                    (sums[n] if n else plan.chunk(sums[n], ours)).add_(term)
        if transfer:
            sums.update(zip(moving, transfer.wait(), strict=True))
        for n, theirs, term in terms:
            plan.chunk(sums[n], theirs).add_(term)
        transfer = plan.peers.pass_on([sums.pop(n) for n in moving])
    assert transfer
    sums.update(zip(moving, transfer.wait(), strict=True))
    return [sums[n].to(x.dtype) if needed[n] else None for n, x in enumerate(inputs)]


class RingAttention(torch.autograd.Function):
    """Its inputs are the query, the key, the value and the tensors that the mods capture."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = _forward(plan, inputs)
        ctx.plan = plan
        ctx.save_for_backward(*inputs, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("attnc has no second derivative; leave create_graph=True out")
        *inputs, out, lse = ctx.saved_tensors
        delta = (d_out * out.float()).sum(-1) - d_lse
        return None, *_backward(ctx.plan, inputs, ctx.needs_input_grad[1:], (d_out, lse, delta))
