"""What the back end did with each attention that it found."""

from typing import NamedTuple


class Finding(NamedTuple):
    file: str
    line: int  # of the product of queries and keys
    reason: str | None = None  # why it was left to PyTorch

    @property
    def taken(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: " + ("taken" if self.taken else f"left: {self.reason}")


findings: list[Finding] = []


def compile_report(*, clear: bool = False) -> list[Finding]:
    """Each attention that `torch.compile(backend="attnc")` has met in this process, in order.

    Args:
        clear: start the next report afresh.
    """
    found = findings.copy()
    if clear:
        del findings[: len(found)]
    return found
