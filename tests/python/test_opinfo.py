"""Every traced op, on the samples of PyTorch's own database: right, or refused.

By default each op gets a few samples, drawn with a fixed seed. ATTNC_ALL_SAMPLES=1 runs them all.
"""

import collections
import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from opinfo_checks import Case, check

from attnc.torch._trace.ops import OPS

pytest.importorskip("expecttest")
op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

RUNS_ALL = os.environ.get("ATTNC_ALL_SAMPLES", "0") != "0"
DTYPES = torch.float32, torch.int64, torch.bool, torch.uint8, torch.bfloat16, torch.float64
PRODUCTS = {
    "matmul",
    "__rmatmul__",
    "bmm",
    "mm",
    "baddbmm",
    "einsum",
    "scaled_dot_product_attention",
}
MOST_ELEMENTS = 20_000
UNDEFINED = {"empty", "empty_like", "new_empty"}  # any contents are right


def traced_name(name):
    """The key of `OPS` that a public name leads to, if any."""
    space, _, last = name.rpartition(".")
    if space not in ("", "nn.functional", "special", "linalg"):
        return None
    return next((x for x in (f"{space}_{last}", last) if x in OPS), None)


def names_of(info):
    return {traced_name(x.name) for x in (info, *info.aliases)} - {None}


def in_place(name):
    return lambda x, *args, **kwargs: getattr(x.clone(), name)(*args, **kwargs)


def method(name):
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def spellings(info):
    """Functions, methods, operators and their in-place forms."""
    found = []
    for form in info, *info.aliases:
        name = traced_name(form.name)
        if name is None:
            continue
        found.append(
            getattr(F, name) if name in ("dropout", "scaled_dot_product_attention") else form.op
        )
        if form.method_variant and form.name == name:
            found.append(method(name))
        if form.inplace_variant and form.name == name:
            found.append(in_place(f"{name}_"))
    return found + ([info.operator_variant] if info.operator_variant else [])


def is_random(name, sample):
    if name == "dropout":
        return sample.kwargs.get("training", True) and 0 < sample.kwargs.get("p", 0.5) < 1
    return bool(sample.kwargs.get("dropout_p"))


def cases_of(info):
    """A list for each type. The spellings take turns."""
    name, forms = traced_name(info.name) or min(names_of(info)), spellings(info)
    for dtype in DTYPES:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        # Random 16-bit floats tie, where a clamp or a maximum has more than one right slope.
        trains = dtype.is_floating_point and info.supports_autograd
        trains = trains and (dtype != torch.bfloat16 or name in PRODUCTS)
        torch.manual_seed(0)
        cases = []
        for sample in info.sample_inputs("cpu", dtype, requires_grad=trains):
            args = sample.input, *sample.args
            sizes = [x.numel() for x in args if isinstance(x, torch.Tensor)]
            if is_random(name, sample) or max(sizes, default=0) > MOST_ELEMENTS:
                continue
            if name == "scaled_dot_product_attention":  # scores of ordinary sizes
                args = tuple((x.detach() / 4).requires_grad_(trains) for x in args)
            function = forms[len(cases) % len(forms)]
            if name in UNDEFINED:
                function = functools.partial(lambda f, *a, **k: f(*a, **k).zero_(), function)
            cases.append(Case(function, args, sample.kwargs, name in PRODUCTS))
        yield dtype, cases


INFOS = {
    info.full_name: info for info in op_db if names_of(info) and info.variant_test_name != "complex"
}


def floats(*shape):
    return torch.randn(*shape, requires_grad=True)


def scores(x):
    whole = (x * 2).round().bfloat16()
    return whole[:2] @ whole.mT


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


# Calls of the ops, and the spellings, that the database lacks.
OTHERS = {
    "__setitem__": lambda x: assign(x, (slice(1, None), slice(None, None, 2)), x[:2, :2]),
    "__len__": lambda x: x * len(x),
    "size": lambda x: x * x.size(1),
    "numel": lambda x: x * x.numel(),
    "nelement": lambda x: x * x.nelement(),
    "dim": lambda x: x * x.dim(),
    "ndimension": lambda x: x * x.ndimension(),
    "is_floating_point": lambda x: x * x.is_floating_point(),
    "type": lambda x: x.type(torch.int32),
    "type_as": lambda x: x.type_as(x > 0),
    "detach": lambda x: x.detach(),
    "cpu": lambda x: x.cpu(),
    "copy": lambda x: torch.zeros(2, 3, 4).copy_(x),
    "zero": lambda x: x.clone().zero_(),
    "fill_diagonal": lambda x: x.clone().fill_diagonal_(2.5),
    "log_sigmoid": F.logsigmoid,
    "_threshold": lambda x: F.threshold(x, 0.1, -2.0),
    "adjoint": lambda x: x.adjoint(),
    "__rlshift__": lambda x: 3 << (x.abs() * 30).long(),
    "__rrshift__": lambda x: -(2**40) >> (x.abs() * 30).long(),
    "__rtruediv__": lambda x: 2 / x,
    "__rfloordiv__": lambda x: 2 // x,
    "topk": lambda x: scores(x).topk(2).values[..., -1],
    "kthvalue": lambda x: scores(x).kthvalue(2).values,
    "sort": lambda x: scores(x).sort().values[..., 1],
    "scatter": lambda x: x.scatter(1, (x[:, :2].abs() * 9).long() % 4, 2.5),
    "__pos__": lambda x: +x,
    "__truediv__": lambda x: x / x[0],
    "__floordiv__": lambda x: x // x[0],
}
UNCHECKED = {
    "cuda": "needs a GPU, and is `cpu` by another name",
    "approx.tanh": "attention-gym defines it, and test_attention_gym.py checks it",
}
# No sample of these can be fused.
ALWAYS_REFUSED = {
    *(
        f"nn.functional.pad.{mode}"
        for mode in ("reflect", "replicate", "replicate_negative", "circular")
    ),
    *(f"round.decimals_{n}" for n in ("0", "3", "neg_3")),
    "nn.functional.linear",
    "norm.nuc",
    *("kthvalue", "sort", "topk", "scatter"),  # see OTHERS
}


def operator_name(info):
    return info.operator_variant and f"__{info.operator_variant.__name__.strip('_')}__"


def test_no_traced_op_goes_unchecked():
    covered = {name for info in INFOS.values() for name in (*names_of(info), operator_name(info))}
    assert OPS.keys() - covered - OTHERS.keys() == UNCHECKED.keys()


@pytest.fixture(scope="module")
def outcomes():
    return collections.Counter()


@pytest.mark.parametrize("name", INFOS)
def test_op(name, outcomes):
    draw, own, wrong = random.Random(name), collections.Counter(), []
    by_type = dict(cases_of(INFOS[name]))
    if RUNS_ALL:
        chosen, spare = [case for cases in by_type.values() for case in cases], []
    else:
        usual = torch.bfloat16 if traced_name(name) in PRODUCTS else next(iter(by_type))
        spare = draw.sample(by_type[usual], len(by_type.pop(usual)))
        others = [case for cases in by_type.values() for case in cases]
        chosen = draw.sample(others, min(len(others), 6))
    for case in chosen + spare:
        if spare and case in spare and own["right"] > 9:
            break
        try:
            own += check(case)
        except Exception as error:
            wrong.append(f"{case}: {type(error).__name__}: {error}")
    outcomes += own
    assert not wrong, f"{len(wrong)} samples are wrong:\n" + "\n".join(wrong[:4])
    assert bool(own["right"]) != (name in ALWAYS_REFUSED), own


@pytest.mark.parametrize("name", OTHERS)
def test_op_that_the_database_lacks(name):
    assert check(Case(OTHERS[name], (floats(3, 4),)))["right"]


def test_most_samples_ran(outcomes):
    if outcomes.total() < len(INFOS):
        pytest.skip("most ops were deselected")
    print(dict(outcomes))
    assert outcomes["right"] > 3 * outcomes["refused"], outcomes
    assert outcomes["backward right"] > 3 * outcomes["backward refused"], outcomes
