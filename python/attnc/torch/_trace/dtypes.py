"""PyTorch's types as those of a graph."""

import torch

LEAST_FLOAT32 = torch.finfo(torch.float32).min
TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.bool: "i1",
    torch.int32: "i32",
    torch.int64: "i64",
}
# A selection reads these as they are.
CODES = {torch.float8_e4m3fn: "f8E4M3FN", torch.float8_e5m2: "f8E5M2"}


def stored_as(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel reads or writes a tensor of `dtype`."""
    return dtype if dtype in TYPES else torch.float32 if dtype.is_floating_point else torch.int32
