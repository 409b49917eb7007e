"""Runs a program with state twice over, eagerly and fused, and compares each call."""

import torch
from attention_checks import assert_rows_near, random_inputs

from attnc.torch import fuse


def attend(q, k, v, scale=0.25):
    return (q @ k.mT * scale).softmax(-1) @ v


def inputs(device="cpu"):
    return random_inputs(device, 1, 2, 8, 12, 16)


class Programs(dict):
    """Each is a generator, given what to use as `fuse`, and then q, k and v.

    It yields the result of each call, and any state that the two runs must leave alike.
    """

    def add(self, program):
        self[program.__name__] = program
        return program


def check_program(program):
    runs = []
    for wrap, dtype in (lambda x: x, torch.float64), (fuse, torch.bfloat16):
        torch.manual_seed(0)
        runs.append(list(program(wrap, *(x.to(dtype) for x in inputs()))))
    for want, got in zip(*runs, strict=True):
        if isinstance(want, torch.Tensor):
            assert type(got) is type(want)
            assert_rows_near(*(x.detach().as_subclass(torch.Tensor) for x in (got, want)))
        else:
            assert repr(got) == repr(want)
