"""How a device mesh divides the batches and heads of one attention among its ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnc.torch._eager.layouts import compact

# Attention's batch and head axes are counted back from the heads, as they broadcast: the heads are
# 0 and the batch is 1. For each such axis, `Dims` has the dimension of one tensor.
Dims = Sequence[int]


def _arrived(tensor: Tensor) -> Tensor:
    """A kernel takes an address, so no op would wait for a collective that is under way."""
    return tensor.clone() if isinstance(tensor, AsyncCollectiveTensor) else tensor


class Split:
    """`sizes` has the result's size along each axis. `operands` are the query, key and value."""

    def __init__(self, operands: Sequence[tuple[DTensor, Dims]], sizes: Sequence[int]) -> None:
        self.mesh, self._sizes = operands[0][0].device_mesh, sizes
        self._axes: list[int | None] = [self._given(operands, n) for n in range(self.mesh.ndim)]
        # A query that is divided in any other way moves to the first axis that divides evenly.
        for n, placement in enumerate(operands[0][0].placements):
            if self._axes[n] is None and not placement.is_replicate():
                even = (
                    axis
                    for axis, size in enumerate(sizes)
                    if size % (self._parts(axis) * self.mesh.size(n)) == 0
                )
                self._axes[n] = next(even, None)
        self.spans = [self._span(axis) for axis in range(len(sizes))]

    def _given(self, operands: Sequence[tuple[DTensor, Dims]], mesh_dim: int) -> int | None:
        """The axis along which an operand is already sharded, with the query's first."""
        for tensor, dims in operands:
            placement = tensor.placements[mesh_dim]
            if type(placement) is Shard and placement.dim % tensor.ndim in dims:
                return dims.index(placement.dim % tensor.ndim)
        return None

    def _parts(self, axis: int) -> int:
        return math.prod(self.mesh.size(n) for n, x in enumerate(self._axes) if x == axis)

    def _span(self, axis: int) -> range:
        """This rank's indices. DTensor cuts as torch.chunk does, a mesh dimension at a time."""
        span = range(self._sizes[axis])
        for n, own in enumerate(self._axes):
            if own == axis:
                count, rank = -(-len(span) // self.mesh.size(n)), self.mesh.get_local_rank(n)
                span = span[rank * count : (rank + 1) * count]
        return span

    def _lines_up(self, tensor: Tensor, dims: Dims, axis: int) -> bool:
        """Whether the tensor's own shards along an axis hold just what each rank needs."""
        if axis >= len(dims):
            return False
        size = tensor.shape[dims[axis]]
        return size == self._sizes[axis] or size % self._parts(axis) == 0

    def _needed(self, tensor: Tensor, dim: int, axis: int) -> Tensor:
        """Cuts a tensor that is whole along an axis, where groups of indices may share an entry."""
        span, size = self.spans[axis], tensor.shape[dim]
        if size == 1 and span:
            return tensor
        group = max(self._sizes[axis] // max(size, 1), 1)
        entries = [index // group for index in span]
        if len(set(map(entries.count, set(entries)))) <= 1:  # the groups here are equal
            return tensor.narrow(dim, min(entries, default=0), len(set(entries)))
        indices = torch.arange(span.start, span.stop, device=tensor.device) // group
        return tensor.index_select(dim, indices)

    def local(self, tensor: Tensor, dims: Dims) -> Tensor:
        """What this rank needs of a DTensor, or of a plain tensor that is whole on each rank."""
        whole = {axis for axis in self._axes if axis is not None}
        if isinstance(tensor, DTensor):
            whole = {axis for axis in whole if not self._lines_up(tensor, dims, axis)}
            placements = [
                Replicate() if axis is None or axis in whole else Shard(dims[axis])
                for axis in self._axes
            ]
            pairs = zip(self._axes, placements, strict=True)
            gradient = [Partial() if axis in whole else placement for axis, placement in pairs]
            if list(tensor.placements) != placements:
                tensor = tensor.redistribute(placements=placements)
            tensor = tensor.to_local(grad_placements=gradient)
            tensor = _arrived(tensor)
        for axis in sorted(whole):
            if axis < len(dims):
                tensor = self._needed(tensor, dims[axis], axis)
        return tensor

    def joined(self, result: Tensor, dims: Dims, order: Sequence[int] | None = None) -> DTensor:
        """The DTensor of which this rank has computed `result`, with that `order` in memory."""
        shape = list(result.shape)
        for dim, size in zip(dims, self._sizes, strict=True):
            shape[dim] = size
        if result.requires_grad:
            result.register_hook(_arrived)  # type: ignore[no-untyped-call]
        order = order or range(result.ndim)
        result = result.permute(*order).contiguous().permute(*map(order.index, range(result.ndim)))
        placements: list[Placement] = [
            Replicate() if axis is None else Shard(dims[axis]) for axis in self._axes
        ]
        strides = compact(shape, order).strides
        return DTensor.from_local(
            result, self.mesh, placements, shape=torch.Size(shape), stride=strides
        )
