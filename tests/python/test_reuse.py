"""A trace serves every call that it can, and none that it can't."""

import enum
import functools
import gc
import logging
import math
import types
import weakref

import numpy
import pytest
import torch
from attention_checks import randn, random_inputs
from torch.nn.attention.flex_attention import and_masks
from variant_checks import Work, check_flex, check_fused

from attnc.torch import flex_attention

WIDTH = 10


@pytest.fixture
def work(monkeypatch):
    return Work(monkeypatch)


@pytest.fixture
def qkv():
    return random_inputs("cpu", 2, 2, 70, 70, 16)


def bottom_right(q, k, v):
    rows, columns = q.shape[2], k.shape[2]
    visible = torch.ones(rows, columns, dtype=torch.bool, device=q.device).tril(columns - rows)
    return (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(~visible, -math.inf).softmax(-1) @ v


def test_sizes_that_were_equal_may_part(work):
    for batch, heads, queries, keys in (2, 2, 72, 72), (3, 5, 80, 130), (1, 1, 65, 66):
        check_fused(bottom_right, *random_inputs("cpu", batch, heads, queries, keys, 72))
    assert (work.traces, work.compiles) == (1, 1)


def test_another_length_class_only_compiles(work):
    for length in 30, 100:
        check_fused(bottom_right, *random_inputs("cpu", 2, 2, length, length, 16))
    assert (work.traces, work.compiles) == (1, 2)


def test_head_size_type_and_sizes_of_one_are_compiled_in(work):
    for shape in (1, 2, 1, 9, 16), (2, 2, 9, 9, 16), (2, 2, 9, 9, 32):
        check_fused(bottom_right, *random_inputs("cpu", *shape))
    check_fused(bottom_right, *random_inputs("cpu", 2, 2, 9, 9, 32, torch.float16))
    assert work.traces == 4


def test_branch_on_a_length(work):
    def function(q, k, v):
        return bottom_right(q * (2 if q.shape[2] > 20 else 1), k, v)

    for length in 10, 30, 20, 21:
        check_fused(function, *random_inputs("cpu", 2, 2, length, length, 16))
    assert work.traces == 2


def test_length_that_python_reads():
    def function(q, k, v):
        return bottom_right(q * math.log(k.shape[2]) / len(range(q.shape[2])), k, v)

    for queries, keys in (3, 10), (3, 60), (5, 60):
        check_fused(function, *random_inputs("cpu", 2, 2, queries, keys, 16))


def test_new_closures_share_a_trace(work, qkv):
    def make(width, table):
        return and_masks(lambda b, h, i, j: i - j < width + 1, lambda b, h, i, j: table[j])

    for width in 3, 40, -5:
        check_flex(*qkv, mask_mod=make(width, torch.rand(80 + width) < 0.5))
    assert (work.traces, work.compiles) == (1, 1)


class Window:
    def __init__(self, width):
        self.width = width

    def __call__(self, b, h, i, j):
        return i - j < self.width


def by_keyword(b, h, i, j, *, width):
    return i - j < width


@pytest.mark.parametrize(
    "make",
    [
        Window,
        lambda n: Window(n).__call__,
        lambda n: functools.partial(by_keyword, width=n),
        lambda n: lambda b, h, i, j, width=n: i - j < width,
        lambda n: (lambda c: lambda b, h, i, j: i - j < c.sizes["w"][0])(
            types.SimpleNamespace(sizes={"w": [n]})
        ),
        lambda n: (lambda t: lambda b, h, i, j: i - j < -t.view(1)[0])(torch.tensor(-n)),
    ],
)
def test_each_way_to_capture_a_number(work, qkv, make):
    for width in 5, 30:
        check_flex(*qkv, mask_mod=make(width))
    assert (work.traces, work.compiles) == (1, 1)


class Settings:
    width = 5

    def __init__(self):
        self._name = "narrow"


class Kind(enum.Enum):
    LOCAL = 1

    @property
    def width(self):
        return Settings.width


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.__class__.width,
        lambda x: type(x).width,
        lambda x: x.width if type(x) is Settings and type(x.width) is int else 1,
        lambda x: 1 if callable(x) else x.width,
        lambda x: 5 if x._name == "narrow" else 30,
        lambda x: vars(x).get("extra", 5),
        lambda x: 5 if "narrow" in str(x.__dict__) else 30,
        lambda x: getattr(by_keyword, "extra", 5),
        lambda x, kind=Kind.LOCAL: kind.width,
    ],
)
def test_indirect_ways_to_read_an_attribute(qkv, monkeypatch, read):
    settings = Settings()

    def mask(b, h, i, j):
        return i - j < read(settings)

    check_flex(*qkv, mask_mod=mask)
    monkeypatch.setattr(Settings, "width", 30)
    monkeypatch.setattr(by_keyword, "extra", 30, raising=False)
    settings._name, settings.extra = "wide", 30
    check_flex(*qkv, mask_mod=mask)


def test_einops_reads_no_length(work):
    einops = pytest.importorskip("einops")

    def function(q, k, v):
        return einops.rearrange(bottom_right(q, k, v), "b h n d -> b n (h d)")

    for length in 10, 20:
        check_fused(function, *random_inputs("cpu", 2, 2, length, length, 16))
    assert work.traces == 1


def test_rebound_global_and_changed_code(work, qkv, monkeypatch):
    def inner(distance):
        return distance < WIDTH

    def mask(b, h, i, j):
        return inner(i - j)

    check_flex(*qkv, mask_mod=mask)
    monkeypatch.setitem(globals(), "WIDTH", 33)
    check_flex(*qkv, mask_mod=mask)
    assert work.traces == 1
    monkeypatch.setitem(globals(), "WIDTH", 7.5)
    check_flex(*qkv, mask_mod=mask)
    inner.__code__ = (lambda distance: distance > -WIDTH).__code__
    check_flex(*qkv, mask_mod=mask)
    assert work.traces == 3


def test_table_changed_in_place_and_rebound(work, device):
    qkv = random_inputs(device, 1, 2, 300, 300, 64)
    group = torch.arange(300, device=device) // 130

    def mask(b, h, i, j):
        return group[i] == group[j]

    check_flex(*qkv, mask_mod=mask)
    group.random_(0, 3)
    check_flex(*qkv, mask_mod=mask)
    group = (torch.arange(900, device=device) // 100)[::2]
    check_flex(*qkv, mask_mod=mask)
    assert work.traces == 1


def test_numbers_that_python_needs_are_guarded(qkv):
    def make(n, flag):
        def mask(b, h, i, j):
            return (i // n == j // n) if flag and n < 20 else j < 2 ** int(math.log2(n))

        return mask

    for n, flag in (4, True), (9, True), (40, True), (9, False), (4, True):
        check_flex(*qkv, mask_mod=make(n, flag))


@pytest.mark.parametrize("scale", [(0.2, -0.2, 0.0, 0.1), (0.0, 0.3)])
def test_scale_of_any_sign(qkv, scale):
    for value in scale:
        check_flex(*qkv, scale=value)


def test_state_out_of_sight_is_traced_at_each_call(work, qkv):
    widths = numpy.array([5, 6])
    for width in 5, 30, 5:
        widths[0] = width
        check_flex(*qkv, mask_mod=lambda b, h, i, j: i - j < widths[0])
    assert (work.traces, work.compiles) == (3, 2)


def test_one_tensor_given_twice_may_become_two(work, qkv):
    check_fused(bottom_right, qkv[0], qkv[0], qkv[0])
    check_fused(bottom_right, *qkv)
    assert work.traces == 1


def test_writes_happen_at_each_call(qkv):
    log, count, logger = [], 0, logging.getLogger(__name__)

    def mask(b, h, i, j):
        nonlocal count
        count += 1
        log.append("traced")
        logger.debug("tracing")
        return j <= i

    for _ in range(3):
        flex_attention(*qkv, mask_mod=mask)
    assert (log, count) == (["traced"] * 3, 3)


def test_no_tensor_is_kept_alive():
    q, table = randn("cpu", 1, 2, 9, 16), torch.randn(9)
    flex_attention(q, q, q, functools.partial(lambda t, s, b, h, i, j: s + t[j], table))
    references = weakref.ref(q), weakref.ref(table)
    del q, table
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_first_call_inside_a_cuda_graph(cuda):
    q, k, v = random_inputs(cuda, 1, 2, 300, 300, 64)
    group = torch.zeros(300, dtype=torch.int64, device=cuda)

    def mask(b, h, i, j):
        return group[i] == group[j]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flex_attention(q, k, v, mask_mod=mask)
    group[170:] = 1
    graph.replay()
    assert torch.equal(out, check_flex(q, k, v, mask_mod=mask))
