"""`--mask` and `--score` mean what Python's own `eval` makes of them."""

import math
import random

import numpy as np
import pytest
import torch
from variant_math import assert_matches, attention, inputs, run

SIZES = {"batch": 2, "heads": 2, "kv_heads": 1, "queries": 40, "keys": 140}
NAMES = {
    "M": SIZES["queries"],
    "N": SIZES["keys"],
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "relu": lambda x: max(x, 0),
    "clamp": lambda x, low, high: min(max(x, low), high),
    "where": lambda condition, x, y: x if condition else y,
} | {name: getattr(math, name) for name in ("tanh", "exp", "exp2", "log", "sqrt", "floor", "inf")}


def elementwise(formula, parameters, dtype):
    function = np.frompyfunc(
        eval(f"lambda {', '.join(parameters)}: {formula}", NAMES), len(parameters), 1
    )
    return lambda *values: torch.from_numpy(function(*(x.numpy() for x in values)).astype(dtype))


def assert_mask(cli, device, formula, python=None):
    tensors = inputs(**SIZES)
    result = run(cli, tensors, "--mask", formula, "--lse", "--device", device)
    assert_matches(result, attention(**tensors, mask=elementwise(python or formula, "bhij", bool)))


@pytest.mark.parametrize(
    "formula",
    [
        "j <= i and i - j < 16",
        "0 <= i + N - M - j < 0x20 or j < 4",
        "not (i - j) % 7 > 2 + b",
        "(j - i) // -8 == (h - 3) % -2 or (i - j) // (h + 2) == -5",
        "(i // 8 == j // 8) | (j & 15 == 0) & (~i | 3 < -9)",
        "j < 9 if h else j > 99 if b else i == j",
        "(i + 1000) * (j + 1000) * 3 % 5 < 2 and i * 2**31 > j * 2**29",
        "-2**2 * i + j > 2 ** 3 ** 0 and (i - j) ** 2 < 10_000",
        "abs(i - j) / 4 < 2.5 or j % 2.5 == 0.5",
        "(i > 9) + (j > 9) + True == 2 != h",
        "(i % 3 and j % 3 or 7) > 1",
        "min(i, j, 20) == max(h, 20) or clamp(j - i, 0, 3) == 2",
        "False",
    ],
)
def test_masks(cli, device, formula):
    assert_mask(cli, device, formula)


def test_where_python_differs(cli, device):
    """`~` of a condition is its opposite, as in PyTorch, and a zero divisor gives zero."""
    assert_mask(cli, device, "~(j > i)", "j <= i")
    assert_mask(cli, device, "j % i + j // i < 3", "i == 0 or j % i + j // i < 3")


@pytest.mark.parametrize(
    "formula",
    [
        "2 * tanh(s / 2)",
        "s - 2 ** -(h + 1) * abs(i - j)",
        "s if j <= i + N - M else -inf",
        "where(s > 0, sigmoid(s), -s ** 2) + relu(b - s) ** 1.5",
        "log(1 + exp(s)) * sqrt(j + 1) / 8 - exp2(clamp(s, -1, .5))",
        "s * (j > i) + floor(j / 7) % 3 + (i - j) // 2.0 * 1e-2",
        "min(s, 1) + max(-s, 0.25, float(h))",
    ],
)
def test_scores(cli, device, formula):
    tensors = inputs(**SIZES)
    result = run(cli, tensors, "--score", formula, "--lse", "--device", device)
    assert_matches(result, attention(**tensors, score=elementwise(formula, "sbhij", float)))


def random_integer(choose, depth):
    if depth == 0:
        return choose(["i", "j", "i", "j", "h", "b", "M", "N", "3", "-5", "64"])
    x, y = (random_integer(choose, choose(range(depth))) for _ in range(2))
    return choose(
        [
            f"{x} + {y}",
            f"{x} - {y}",
            f"({x}) * {choose([-3, 2, 1000])}",
            f"{x} // {choose([-4, 3, 16, '(h + 2)'])}",
            f"{x} % {choose([-4, 7, 32, '(j + 1)'])}",
            f"({x} {choose('&|')} {y})",
            f"{choose(['min', 'max'])}({x}, {y})",
            f"{choose(['abs', '-', '~'])}({x})",
            f"({x} if {y} < j else {y})",
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_masks(cli, seed):
    choose = random.Random(seed).choice
    x, y, z = (random_integer(choose, 4) for _ in range(3))
    assert_mask(cli, "cpu", f"({x} < {y}) != (({z}) % 3 == 0)")


def test_a_typo_gets_a_caret_and_a_suggestion(cli):
    says = r"did you mean 'tanh'\?\n  30 \* tahn\(s / 30\)\n       \^~~~\n"
    cli.refuses("graph", "--score", "30 * tahn(s / 30)", says=says)
    cli.refuses("graph", "--mask", "", says="empty")


def test_a_formula_stays_a_comment_in_the_graph(cli):
    graph = cli("graph", "--mask", "j <= i\r\nor j // 2 == 0", "--head-dim", 16).stdout
    assert "// j <= i  or j // 2 == 0\n" in graph
    assert "check passed" in cli("run", "-", "--seq", 9, "--check", input=graph).stdout
