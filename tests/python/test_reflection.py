"""A fused function that asks about its objects gets eager PyTorch's answers."""

import collections.abc
import dataclasses
import enum
import functools
import gc
import numbers
import operator
import types
import typing
import weakref

import numpy
import pytest
import torch
from program_checks import Programs, attend, check_program, inputs
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary
from variant_checks import Work

import attnc
from attnc.torch import fuse, scaled_dot_product_attention

PROGRAMS = Programs()
program = PROGRAMS.add


def choosing(question):
    """A function whose result shows the answer."""
    return lambda q, k, v, *rest: attend(q, k, v, 0.5 if question(k, v, *rest) else 0.05)


class Tagged(torch.Tensor):
    gain = 0.1

    def scaled(self):
        return self * self.gain


@dataclasses.dataclass
class Config:
    scale: float = 0.1


class Pair(typing.NamedTuple):
    first: float
    second: float = 0.0


class Kind(enum.Enum):
    LOCAL = 1
    GLOBAL = 2


NOTHING, DEFAULT_PAIR = Config(), Pair(1.0)
OBJECTS = [
    *(None, 3, 0.5, True, "text", numpy.float32(2), numpy.int64(2), Kind.LOCAL, Kind.GLOBAL),
    *([1], {"a": 1}, {1}, (1, 2), torch.Size([2]), DEFAULT_PAIR, Pair(1.0), Config(), NOTHING),
    *(Config, nn.Dropout(), nn.ModuleList(), torch.ones(2), nn.Parameter(torch.ones(2))),
    *(torch.ones(2).as_subclass(Tagged), attend, torch.relu, torch),
]
QUESTIONS = [
    lambda x: x is None,
    lambda x: x is NOTHING,
    lambda x: x is DEFAULT_PAIR,
    lambda x: x is Kind.LOCAL,
    lambda x: x is attend or x is torch.relu or x is torch,
    lambda x: isinstance(x, torch.Tensor),
    lambda x: isinstance(x, nn.Parameter),
    lambda x: isinstance(x, (Tagged, Config)),
    lambda x: isinstance(x, Pair | nn.Dropout),
    lambda x: isinstance(x, int),
    lambda x: isinstance(x, float),
    lambda x: isinstance(x, numbers.Number),
    lambda x: isinstance(x, numpy.generic),
    lambda x: isinstance(x, torch.Size),
    lambda x: isinstance(x, type),
    lambda x: isinstance(x, collections.abc.Iterable),
    lambda x: isinstance(x, collections.abc.Mapping),
    lambda x: issubclass(type(x), Config),
    lambda x: type(x) is torch.Tensor,
    lambda x: type(x) in (Tagged, Pair, Kind, list),
    lambda x: type(x) is Pair or type(x) is Config,
    lambda x: x.__class__ is Config,
    lambda x: type(x).__name__ == "Parameter",
    lambda x: torch.is_tensor(x),
    lambda x: callable(x),
    lambda x: hasattr(x, "__len__"),
    lambda x: hasattr(x, "keys"),
    lambda x: hasattr(x, "scale") or hasattr(x, "gain"),
    lambda x: dataclasses.is_dataclass(x),
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_question_about_each_kind_of_object(question):
    qkv, function = inputs(), fuse(choosing(lambda k, v, x: question(x)))
    answers = {truth: fuse(choosing(lambda k, v, x: x))(*qkv, truth) for truth in (False, True)}
    wrong = [x for x in OBJECTS if not function(*qkv, x).equal(answers[bool(question(x))])]
    assert not wrong


@pytest.mark.parametrize(
    "question",
    [
        lambda k, v: k is v,
        lambda k, v: id(k) == id(v),
        lambda k, v: len({k, v}) == 1,
        lambda k, v: k.to(k.dtype) is v,
        lambda k, v: any(x is v for x in (k,)),
    ],
)
def test_one_tensor_or_two(question):
    def asks(fuse, q, k, v):
        class Layer(nn.Module):
            def forward(self, q, k, v):
                return choosing(question)(q, k, v)

        for function in fuse(choosing(question)), fuse(Layer()):
            for values in v, k, k.clone(), k:
                yield function(q, k, values)

    check_program(asks)


def test_saved_graph_of_a_tensor_given_twice():
    q, k, _ = inputs()
    assert "%v:" in fuse(attend).graph(q, k, k)
    assert "constant 0.5 " in fuse(choosing(lambda k, v: k is v)).graph(q, k, k)


@program
def objects_that_become_one(fuse, *qkv):
    first, second = Config(), Config()
    for other in second, first, second:
        yield fuse(choosing(lambda k, v, a, b: a is b))(*qkv, first, other)


@program
def attributes_of_a_tensor(fuse, q, k, v):
    for read in (
        lambda k: getattr(k, "descale", 0.05),
        lambda k: k.descale if hasattr(k, "descale") else 0.05,
        lambda k: k.__dict__.get("descale", 0.05),
        lambda k: 0.1 + 0.2 * len(vars(k)),
        lambda k: getattr(k.mT, "descale", 0.05),
    ):
        function = fuse(lambda q, k, v, read=read: attend(q, k, v, read(k)))
        yield function(q, k, v)
        for k.descale in 0.5, 0.2, torch.tensor(0.3):
            yield function(q, k, v)
        del k.descale
        yield function(q, k, v)


@program
def attributes_that_the_function_sets(fuse, q, k, v):
    def function(q, k, v):
        k.uses = getattr(k, "uses", 0) + 1
        doubled = 2 * q
        doubled.scale = 0.2 / k.uses
        return attend(doubled, k, v, doubled.scale)

    yield from (fuse(function)(q, k, v) for _ in range(3))
    yield k.uses


@program
def state_of_a_parameter(fuse, *qkv):
    scale = nn.Parameter(torch.tensor(0.1))

    def function(q, k, v):
        step = 0 if scale.grad is None else scale.grad
        factor = getattr(scale, "multiplier", 1) * (2 if scale.requires_grad else 1)
        return attend(q, k, v, scale * factor + step * scale.is_leaf)

    for name, value in ("multiplier", 2), ("grad", torch.tensor(0.1)), ("requires_grad", False):
        yield fuse(function)(*qkv)
        setattr(scale, name, value)
        with torch.no_grad():
            yield fuse(function)(*qkv)


@program
def layout_of_an_input(fuse, q, k, v):
    for keys in k, k.mT.contiguous().mT:
        yield fuse(choosing(lambda k, v: k.is_contiguous()))(q, keys, v)


@program
def tables_keyed_by_tensor(fuse, q, k, v):
    for table, key in ({}, lambda x: x), ({}, lambda x: id(x)), (WeakTensorKeyDictionary(), None):
        key = key or (lambda x: x)
        table[key(k)] = 0.5
        function = fuse(lambda q, k, v, t=table, key=key: attend(q, k, v, t.get(key(k), 0.05)))
        yield from (function(q, keys, v) for keys in (k, k.clone(), k))


@program
def subclass_that_changes_no_op(fuse, q, k, v):
    def function(q, k, v):
        return attend(q, k.scaled(), v, 4 if isinstance(k.mT, Tagged) else 1)

    k = k.as_subclass(Tagged)
    yield fuse(function)(q, k, v)
    k.gain = 0.05
    yield fuse(function)(q, k, v)


@program
def getattr_and_operators_of_an_object(fuse, *qkv):
    class Options:
        def __getattr__(self, name):
            if name not in values:
                raise AttributeError(name)
            return values[name]

        def __rmul__(self, other):
            return other * getattr(self, "gain", 1)

    values, options = {"scale": 0.1}, Options()
    for change in {}, {"scale": 0.2}, {"gain": 2}:
        values.update(change)
        yield fuse(lambda q, k, v: attend(q, k, v, options.scale * options))(*qkv)


@program
def dataclass_helpers(fuse, *qkv):
    for config in Config(0.4), Config(0.1):
        yield fuse(lambda q, k, v, c: attend(q, k, v, **dataclasses.asdict(c)))(*qkv, config)
        doubled = fuse(lambda q, k, v, c: attend(q, k, v, dataclasses.replace(c).scale * 2))
        yield doubled(*qkv, config)


@program
def tuple_that_is_called(fuse, *qkv):
    shared = Config()

    class Scaler(typing.NamedTuple):
        factor: int

        def __call__(self):
            return self.factor * shared.scale

    for shared.scale in 0.05, 0.2:
        yield fuse(lambda q, k, v, x: attend(q, k, v, x() + Scaler(1)()))(*qkv, Scaler(2))


@program
def dispatch_on_type(fuse, *qkv):
    @functools.singledispatch
    def scale_of(x):
        return 0.05

    scale_of.register(Config, lambda x: x.scale)
    scale_of.register(float, lambda x: x)
    for x in "none", Config(0.5), 0.3, Config(0.2):
        yield fuse(lambda q, k, v, x: attend(q, k, v, scale_of(x)))(*qkv, x)


@program
def patterns_and_exceptions(fuse, *qkv):
    class Unknown(Exception):
        pass

    def scale_of(x):
        match x:
            case float():
                return x
            case [a, b]:
                return a + b
            case {"scale": scale}:
                return scale
        raise Unknown

    def function(q, k, v, x):
        try:
            return attend(q, k, v, scale_of(x))
        except Unknown:
            return attend(q, k, v, 0.05)

    for x in None, 0.3, [0.1, 0.1], [0.1], (0.2, 0.2), {"scale": 0.5}, {}:
        yield fuse(function)(*qkv, x)


@program
def helpers_that_dynamo_has_wrapped(fuse, *qkv):
    squash, helper = torch.compile(nn.Tanh(), backend="eager"), torch.compiler.disable(attend)
    yield fuse(lambda q, k, v: helper(squash(q), k, v))(*qkv)


@program
def ops_that_give_the_tensor_itself(fuse, q, k, v):
    for same in (
        lambda x: x.contiguous(),
        lambda x: x.cpu(),
        lambda x: +x,
        lambda x: torch.as_tensor(x),
        lambda x: nn.functional.dropout(x, training=False),
    ):
        by_identity = fuse(choosing(lambda k, v, same=same: same(k) is k))
        by_attribute = fuse(choosing(lambda k, v, same=same: hasattr(same(k), "tag")))
        for key in k.clone(), k.mT.contiguous().mT:
            yield by_attribute(q, key, v)
            key.tag = 1
            yield by_attribute(q, key, v)
            yield by_identity(q, key, v)


@program
def a_change_by_way_of_as_tensor(fuse, q, k, v):
    def function(q, k, v):
        s = q @ k.mT / 8
        torch.as_tensor(s).mul_(3)
        return s.softmax(-1) @ v

    yield fuse(function)(q, k, v)


@program
def the_classes_of_data_types(fuse, q, k, v):
    kinds = torch.BoolTensor, (torch.FloatTensor, torch.cuda.LongTensor)
    function = fuse(choosing(lambda k, v, mask: isinstance(mask, kinds)))
    for dtype in torch.bool, torch.int64, torch.float32:
        yield function(q, k, v, torch.ones(3, dtype=dtype))


@program
def identity_by_a_function(fuse, q, k, v):
    function = fuse(choosing(lambda k, v: operator.is_(k, v)))
    yield from (function(q, k, value) for value in (v, k, v))


@program
def one_result_twice(fuse, q, k, v):
    first, second = fuse(lambda q, k, v: (attend(q, k, v),) * 2)(q, k, v)
    yield from (first, first is second)


@program
def attributes_of_a_decorated_function(fuse, q, k, v):
    @fuse
    def function(q, k, v):
        function.calls = getattr(function, "calls", 0) + 1
        return attend(q, k, v, getattr(function, "gain", 0.1) / function.calls)

    for gain in 0.5, 2.0:
        function.gain = gain
        yield from (function(q, k, v), function.calls)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check_program(PROGRAMS[name])


@pytest.mark.parametrize(
    "question, mode",
    [
        (lambda: torch.is_grad_enabled(), torch.no_grad),
        (lambda: torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
        (lambda: torch.backends.mkldnn.enabled, lambda: torch.backends.mkldnn.flags(False)),
        (
            lambda: torch.backends.cuda.flash_sdp_enabled(),
            lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:TF32")
def test_pytorchs_settings(question, mode, monkeypatch):
    work = Work(monkeypatch)

    def asks(fuse, *qkv):
        function = fuse(choosing(lambda k, v: question()))
        for _ in range(2):
            yield function(*qkv)
            with torch.no_grad():
                yield function(*qkv)
            with mode():
                yield function(*qkv)

    check_program(asks)
    assert work.traces <= 3


def test_pytorchs_decorators_and_super_cost_no_traces(monkeypatch):
    class Base(nn.Module):
        @torch.autocast("cpu", enabled=False)
        @torch.no_grad()
        def forward(self, q, k, v):
            return attend(q, k, v)

    class Derived(Base):
        def forward(self, q, k, v):
            return super().forward(q, k, v)

    layer, qkv, work = fuse(Derived()), inputs(), Work(monkeypatch)
    assert all(layer(*qkv).equal(layer(*qkv)) for _ in range(2))
    assert work.traces == 1


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return -result if func is torch.Tensor.softmax else result


class OwnProduct(torch.Tensor):
    def __matmul__(self, other):
        return 2 * torch.matmul(self, other)


@pytest.mark.parametrize(
    "kind, name", [(Negating, "__torch_function__"), (OwnProduct, "__matmul__")]
)
def test_subclass_that_changes_ops_is_refused(kind, name):
    q, k, v = inputs()
    message = rf"program_checks\.py:\d+: matmul: q is a {kind.__name__}, whose {name}"
    with pytest.raises(attnc.UnsupportedError, match=message):
        fuse(attend)(q.as_subclass(kind), k, v)


class Sharpening(TorchFunctionMode):
    factor = 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.softmax, torch.softmax, nn.functional.softmax):
            args = args[0] * self.factor, *args[1:]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "softmax",
    [
        lambda s: s.softmax(-1),
        lambda s: torch.softmax(s, -1),
        lambda s: nn.functional.softmax(s, -1),
    ],
)
def test_a_mode_of_the_users_sees_each_op(softmax):
    def function(q, k, v):
        s = (q @ k.transpose(2, 3)).view(q.shape[0], -1, q.size(2), k.size(2)) / 8
        s *= 1 - torch.ones(k.shape[2])[None] / 2
        return softmax(s) @ v

    def under_modes(fuse, *qkv):
        mode = Sharpening()

        def enters(q, k, v):
            with mode:
                return function(q, k, v)

        for mode.factor in 4, 2:
            yield fuse(function)(*qkv)
            yield fuse(enters)(*qkv)
            with torch.device("cpu"), mode:
                out = fuse(function)(*qkv)
            yield out

    check_program(under_modes)


def test_a_mode_costs_attncs_own_functions_no_traces(monkeypatch):
    qkv, mask, work = inputs(), torch.rand(8, 12) < 0.8, Work(monkeypatch)
    with Sharpening():
        results = [scaled_dot_product_attention(*qkv, mask) for _ in range(3)]
    assert work.traces == 1
    assert results[2].equal(scaled_dot_product_attention(*qkv, mask))


def test_identity_of_numbers_is_refused():
    unset = -1.0
    function = fuse(choosing(lambda k, v, x: x is unset))
    qkv = inputs()
    assert function(*qkv, 2.0).equal(fuse(attend)(*qkv, 0.05))
    with pytest.raises(attnc.UnsupportedError, match="compares the number unset"):
        function(*qkv, unset)


def test_a_trace_frees_its_tensors_with_no_collection():
    state, (q, k, v) = types.SimpleNamespace(step=0), inputs()

    def function(q, k, v):
        state.step += 1
        return attend(q, k, v, getattr(k, "scale", 0.1))

    reference = weakref.ref(k)
    gc.disable()
    try:
        fuse(function)(q, k, v)
        del k
        assert reference() is None
    finally:
        gc.enable()


def test_a_refusal_that_the_function_catches_still_counts():
    def function(q, k, v, gain):
        try:
            scale = float(gain)
        except RuntimeError:
            scale = 1.0
        return attend(q, k, v, scale)

    with pytest.raises(attnc.UnsupportedError, match=r"reflection\.py:\d+: float: Python can't"):
        fuse(function)(*inputs(), torch.tensor(0.1))


def test_an_attribute_on_a_result_is_refused():
    def function(q, k, v):
        out = attend(q, k, v)
        out.descale = 0.5
        return out

    with pytest.raises(attnc.UnsupportedError, match="would lose its attribute descale"):
        fuse(function)(*inputs())


def test_contiguous_costs_a_plain_tensor_no_trace(monkeypatch):
    work, (q, k, v) = Work(monkeypatch), inputs()
    function = fuse(lambda q, k, v: attend(q, k.contiguous(), v))
    for key in k, k.transpose(1, 2).contiguous().transpose(1, 2):
        function(q, key, v)
    assert work.traces == 1
