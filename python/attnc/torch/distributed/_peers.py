"""The ranks of a process group, and the transfers among them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnc._errors import InvalidArgumentError

_DESCRIPTION_BYTES = 512


class Transfer:
    """Tensors on their way from the previous rank."""

    def __init__(
        self, works: Sequence[Any], sent: list[Tensor], arriving: list[Tensor], device: torch.device
    ) -> None:
        self._works, self._sent, self._arriving, self._device = works, sent, arriving, device

    def wait(self) -> list[Tensor]:
        """NCCL makes the current stream wait, and gloo the host."""
        for work in self._works:
            work.wait()
        arrived = [tensor.to(self._device) for tensor in self._arriving]
        self._works, self._sent, self._arriving = [], [], []
        return arrived


class Peers:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        if not dist.is_initialized():
            raise InvalidArgumentError(
                "there is no process group; call torch.distributed.init_process_group first"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidArgumentError(
                f"group is {group!r}; pass a ProcessGroup that this rank is in, such as "
                "mesh.get_group(name)"
            )
        self._group, self._device = group, device
        self.rank, self.size = group.rank(), group.size()
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # gloo sends only from the host's memory.
        self.through_host = backends.get(device.type, "gloo") == "gloo"
        self._wire = torch.device("cpu") if self.through_host else device
        self._tags = itertools.count()

    def pass_on(self, tensors: Sequence[Tensor]) -> Transfer:
        """Starts sending contiguous tensors to the next rank, and receiving the previous one's."""
        if self.size == 1 or not tensors:
            return Transfer([], [], list(tensors), self._device)
        sent = [tensor.to(self._wire) for tensor in tensors]
        arriving = [torch.empty_like(tensor) for tensor in sent]
        operations = []
        for pair, tag in zip(zip(sent, arriving, strict=True), self._tags, strict=False):
            for move, tensor, way in zip((dist.isend, dist.irecv), pair, (1, -1), strict=True):
                peer = dist.get_global_rank(self._group, (self.rank + way) % self.size)
                operations.append(dist.P2POp(move, tensor, peer, self._group, tag))
        return Transfer(dist.batch_isend_irecv(operations), sent, arriving, self._device)

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        own = tensor.detach().to(self._wire).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, self._group)
        return parts

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Each rank's tensor. This rank's is the one given, so its gradient passes."""
        parts = enumerate(self._gather(tensor))
        return [tensor if rank == self.rank else x.to(self._device) for rank, x in parts]

    def _gather_text(self, text: str) -> list[str]:
        own = text.encode().ljust(_DESCRIPTION_BYTES)[:_DESCRIPTION_BYTES]
        parts = self._gather(torch.tensor(list(own), dtype=torch.uint8))
        return [bytes(part.tolist()).decode(errors="ignore").rstrip() for part in parts]

    def _may_compare(self, check: bool) -> bool:
        """Only with `check` may that wait for a GPU."""
        return self.size > 1 and (check or self.through_host)

    @contextlib.contextmanager
    def refusing_together(self, check: bool) -> Iterator[None]:
        """Raises on every rank if the body refuses an argument on any."""
        try:
            yield
        except Exception as refusal:
            if self._may_compare(check):
                self._gather_text(str(refusal) or repr(refusal))
            raise
        for rank, text in enumerate(self._gather_text("") if self._may_compare(check) else ()):
            if text:
                raise InvalidArgumentError(f"on rank {rank}: {text}")

    def agree(self, facts: Mapping[str, object], check: bool) -> None:
        """Raises on every rank if they differ."""
        if not self._may_compare(check):
            return
        texts = self._gather_text("\n".join(map(str, facts.values())))
        first, *others = (text.split("\n") for text in texts)
        for rank, other in enumerate(others, 1):
            for name, ours, theirs in zip(facts, first, other, strict=False):
                if ours != theirs:
                    raise InvalidArgumentError(
                        f"{name} is {ours} on rank 0 and {theirs} on rank {rank}; it must be the "
                        "same on every rank"
                    )
