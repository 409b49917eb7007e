"""When a call may wait for the device, to name the cause of a NaN."""

import os

import torch

ALWAYS_CHECKS = os.environ.get("ATTNC_CHECK", "0") not in ("", "0")


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on its device now goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
