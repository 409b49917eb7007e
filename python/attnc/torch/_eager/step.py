"""One plan of KV splits for all the layers of an engine's step."""

from collections.abc import Hashable
from contextvars import ContextVar, Token

from torch import Tensor

current: "ContextVar[Step | None]" = ContextVar("step", default=None)


class Step:
    """A context in which attention's layers plan their KV splits once.

    The first call plans. A later one takes that plan if it has the same shapes, options, stream and
    `tables`. Make a new `Step` for each step, and for each capture of a CUDA graph.

    Args:
        tables: The requests' lengths and offsets, such as `cu_seqlens_q` and `seqused_k`, which
            must not change until the step ends. A call that has others plans for itself.
    """

    def __init__(self, *tables: Tensor) -> None:
        for table in tables:
            if not isinstance(table, Tensor):
                raise TypeError(f"a Step takes tensors, not {type(table).__name__}")
        self._tables = tables  # kept, so that no other tensor gets their addresses
        self._tokens: list[Token[Step | None]] = []
        self.workspaces: dict[Hashable, Tensor] = {}  # which hold the plans

    def holds(self, address: int) -> bool:
        """Whether a table's first or second element is there. Ends are read from the second."""
        return any(address - x.data_ptr() in (0, x.stride(0) * x.itemsize) for x in self._tables)

    def __enter__(self) -> "Step":
        self._tokens.append(current.set(self))
        return self

    def __exit__(self, *error: object) -> None:
        current.reset(self._tokens.pop())
        if not self._tokens:
            self.workspaces.clear()
