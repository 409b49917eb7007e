"""What one call of a fused function writes, the next one reads, as in eager PyTorch."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import sys
import types
import typing

import pytest
import torch
from program_checks import Programs, attend, check_program, inputs
from torch import nn
from variant_checks import Work

import attnc
from attnc.torch import flex_attention, fuse

PROGRAMS = Programs()
program = PROGRAMS.add
STEP = 0


def calls(function, *args, count=4):
    return (function(*args) for _ in range(count))


@program
def counter_on_self(fuse, *qkv):
    class Annealed(nn.Module):
        step = 0

        def forward(self, q, k, v):
            self.step += 1
            return attend(q, k, v, 1 / (2 + self.step))

    layer = Annealed()
    yield from calls(fuse(layer), *qkv)
    layer.step = 0
    yield from calls(fuse(layer.forward), *qkv)
    yield layer.step, Annealed.step


@program
def counter_on_the_class(fuse, *qkv):
    class Counted(nn.Module):
        total = 0

        def forward(self, q, k, v):
            before = self.total
            type(self).total += 1
            return attend(q, k, v, 1 / (1 + before + self.total))

    yield from calls(fuse(Counted()), *qkv)
    yield Counted.total


@program
def counter_in_a_base_class(fuse, *qkv):
    class Base(nn.Module):
        step = 0

        def forward(self, q, k, v):
            self.step += 1
            return attend(q, k, v, 0.5 / self.step)

    class Derived(Base):
        def forward(self, q, k, v):
            return super().forward(q, k, v) * self.step

    yield from calls(fuse(Derived()), *qkv)


@program
def nonlocal_shared_by_two_functions(fuse, *qkv):
    step = 0

    def advance():
        nonlocal step
        step += 1

    def function(q, k, v):
        advance()
        return attend(q, k, v, 0.5 / step)

    yield from calls(fuse(function), *qkv)
    yield step


def advance_global():
    global STEP
    STEP += 1


@program
def global_that_a_helper_advances(fuse, *qkv):
    def function(q, k, v):
        advance_global()
        return attend(q, k, v, 0.5 / STEP)

    globals()["STEP"] = 0
    yield from calls(fuse(function), *qkv)
    yield STEP


@program
def global_set_through_its_module(fuse, *qkv):
    def function(q, k, v, module=sys.modules[__name__]):
        module.STEP += 2
        return attend(q, k, v, 1 / STEP)

    globals()["STEP"] = 0
    yield from calls(fuse(function), *qkv)


@program
def flag_that_the_first_call_clears(fuse, *qkv):
    first = True

    def function(q, k, v):
        nonlocal first
        scale, first = 0.4 if first else 0.1, False
        return attend(q, k, v, scale)

    yield from calls(fuse(function), *qkv)
    first = True
    yield from calls(fuse(function), *qkv)


@program
def attribute_of_the_function(fuse, *qkv):
    def function(q, k, v):
        function.calls = getattr(function, "calls", 0) + 1
        return attend(q, k, v, 0.5 / function.calls)

    yield from calls(fuse(function), *qkv)
    yield function.calls


@program
def mutable_default(fuse, *qkv):
    def function(q, k, v, seen=[]):  # noqa: B006
        seen.append(q.shape[2])
        return attend(q, k, v, 4 / sum(seen))

    yield from calls(fuse(function), *qkv)
    yield function.__defaults__


CHANGES = {
    "append": ([1], lambda x: (x.append(x[-1] + 1), x[-1])[1]),
    "insert": ([1], lambda x: (x[0], x.insert(0, len(x) + 1), x[0])[2]),
    "extend": ([1], lambda x: (x.extend([1, 2]), len(x))[1]),
    "pop": ([1, 2, 3, 4, 5], lambda x: x.pop()),
    "reverse": ([1, 4], lambda x: (x[0], x.reverse(), x[0])[2]),
    "set item": ([1], lambda x: (x.__setitem__(-1, x[0] + 1), x[0])[1]),
    "delete": ([1, 2, 3, 4, 5], lambda x: (x.__delitem__(0), x[0])[1]),
    "+=": ([1], lambda x: len(x.__iadd__([2]))),
    "update": ({"n": 1}, lambda x: (x.update(n=x["n"] + 1), x["n"])[1]),
    "setdefault": ({}, lambda x: (x.setdefault("log", []).append(1), len(x["log"]))[1]),
    "add": ({1}, lambda x: (x.add(max(x) + 1), len(x))[1]),
    "discard": ({1, 2, 3, 4, 5}, lambda x: (x.discard(max(x)), max(x))[1]),
    "rotate": (collections.deque([1, 2, 3]), lambda x: (x.rotate(), x[0])[1]),
    "bounded": (collections.deque([1], 2), lambda x: (x.append(x[-1] + 1), sum(x))[1]),
    "count": (collections.Counter(), lambda x: (x.update(["a"]), x["a"])[1]),
    "group": (collections.defaultdict(list), lambda x: (x[3].append(0), len(x[3]))[1]),
    "next": (iter(range(1, 9)), next),
    "random": (random.Random(3), lambda x: x.randint(1, 9)),
    "vars": (types.SimpleNamespace(n=1), lambda x: (vars(x).update(n=x.n + 1), x.n)[1]),
    "setattr": (types.SimpleNamespace(n=1), lambda x: (setattr(x, "n", x.n + 1), x.n)[1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_way_to_change_an_object(name):
    start, change = CHANGES[name]

    def changes(fuse, *qkv):
        state = copy.deepcopy(start)
        yield from calls(fuse(lambda q, k, v: attend(q, k, v, 0.5 / change(state))), *qkv)
        yield isinstance(state, typing.Iterator | random.Random) or state

    check_program(changes)


@program
def generator_and_own_iterator(fuse, *qkv):
    class Halves:
        value = 1.0

        def __next__(self):
            self.value /= 2
            return self.value

    steps, halves = (n / 10 for n in range(9)), Halves()
    yield from calls(fuse(lambda q, k, v: attend(q, k, v, next(steps) / 2 + next(halves))), *qkv)


@program
def iterator_made_by_the_first_call(fuse, *qkv):
    state = types.SimpleNamespace(scales=[0.1, 0.4, 0.2])

    def function(q, k, v):
        if not hasattr(state, "cycle"):
            state.cycle = itertools.cycle(state.scales)
        return attend(q, k, v, next(state.cycle))

    yield from calls(fuse(function), *qkv)


@program
def numbers_cached_on_self(fuse, q, k, v):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.by_length = None, {}

        def forward(self, q, k, v):
            if self.scale is None:
                self.scale = 2 / k.shape[2]
                self.shapes = shapes = [q.shape]
                shapes.append(k.shape)
            if k.shape[2] not in self.by_length:
                self.by_length[k.shape[2]] = 1 + len(self.by_length)
            return attend(q, k, v, self.scale * self.by_length[k.shape[2]])

    layer = fuse(Cached())
    for keys in 12, 12, 7, 12, 7:
        yield layer(q, k[:, :, :keys], v[:, :, :keys])
    yield layer.scale, layer.by_length, layer.shapes


@program
def input_kept_for_the_next_call(fuse, q, k, v):
    state = types.SimpleNamespace(values=None)

    def function(q, k, v):
        previous, state.values = state.values, v
        return attend(q, k, v if previous is None else previous)

    for values in v, -v, 2 * v:
        yield fuse(function)(q, k, values)
        yield state.values is values


@program
def attribute_that_is_used_up(fuse, *qkv):
    state = types.SimpleNamespace()

    def function(q, k, v):
        if not hasattr(state, "once"):
            return attend(q, k, v)
        scale = state.once
        del state.once
        return attend(q, k, v, scale)

    for _ in range(2):
        state.once = 0.05
        yield from calls(fuse(function), *qkv, count=2)


@program
def property_that_advances(fuse, q, k, v):
    class Schedule:
        step = 0

        @property
        def next_scale(self):
            self.step += 1
            return 0.5 / self.step

    def function(q, k, v):
        first = schedule.next_scale
        return attend(q, k, v, first + schedule.next_scale * (k.shape[2] > 8)) * schedule.step

    schedule = Schedule()
    for keys in 12, 12, 7, 12, 7:  # each change tries a trace that doesn't hold
        yield fuse(function)(q, k[:, :, :keys], v[:, :, :keys])
    yield schedule.step


@program
def property_with_a_setter(fuse, *qkv):
    class Schedule:
        _steps = 1

        @property
        def steps(self):
            return self._steps

        @steps.setter
        def steps(self, value):
            self._steps = min(value, 3)

    def function(q, k, v):
        schedule.steps += 1
        return attend(q, k, v, 1 / schedule.steps)

    schedule = Schedule()
    yield from calls(fuse(function), *qkv)


@program
def object_made_in_the_function(fuse, *qkv):
    @dataclasses.dataclass
    class Totals:
        keys: int = 0

        def add(self, count):
            self.keys += count

    state = types.SimpleNamespace(totals=None)

    def function(q, k, v):
        state.totals = state.totals or Totals()
        state.totals.add(k.shape[2])
        return attend(q, k, v, 4 / state.totals.keys)

    yield from calls(fuse(function), *qkv)
    yield type(state.totals.keys), state.totals.keys


@program
def settings_behind_a_cache(fuse, *qkv):
    @functools.cache
    def settings(name):
        return {"scale": 0.1}

    function = fuse(lambda q, k, v: attend(q, k, v, settings("attention")["scale"]))
    for scale in 0.4, 0.2:
        yield function(*qkv)
        settings("attention")["scale"] = scale


@program
def value_changed_for_a_while(fuse, *qkv):
    state = types.SimpleNamespace(scale=0.4)

    @contextlib.contextmanager
    def halved():
        state.scale /= 2
        yield
        state.scale *= 2

    def function(q, k, v):
        with halved():
            out = attend(q, k, v, state.scale)
        return out * state.scale

    yield from calls(fuse(function), *qkv, count=2)
    yield state.scale


@program
def missing_items_and_names(fuse, *qkv):
    scales = []

    def function(q, k, v):
        try:
            return attend(q, k, v, scales[0])
        except IndexError:
            return attend(q, k, v, later if "later" in options else 0.3)

    options = {}
    yield fuse(function)(*qkv)
    later = options["later"] = 0.1
    yield fuse(function)(*qkv)
    scales.append(0.5)
    yield fuse(function)(*qkv)


@program
def buffer_changed_between_calls(fuse, *qkv):
    layer = nn.Module()
    layer.register_buffer("scale", torch.tensor(0.4))
    function = fuse(lambda q, k, v: attend(q, k, v, layer.scale))
    for _ in range(2):
        yield function(*qkv)
        layer.scale.mul_(0.5)
        yield function(*qkv)
        layer.scale = layer.scale * 1.5


@program
def subclasses_and_bound_methods_of_containers(fuse, *qkv):
    class Settings(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    def function(q, k, v):
        settings.keys_seen += k.shape[2]
        note(q.shape[2])
        return attend(q, k, v, 8 / (settings["keys_seen"] + sum(log)))

    settings, log = Settings(keys_seen=0), []
    note = log.append
    yield from calls(fuse(function), *qkv)
    yield [type(x) is int for x in (*log, *settings.values())]


@program
def keys_appended_to_a_list(fuse, q, k, v):
    cache = []

    def function(q, k):
        cache.append(k)
        return attend(q, torch.cat(cache, 2), torch.cat(cache, 2))

    yield from (fuse(function)(q, keys) for keys in (k, v, -k))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check_program(PROGRAMS[name])


def test_a_counter_costs_no_compile_and_a_first_write_no_more_traces(monkeypatch):
    state, qkv, work = types.SimpleNamespace(step=0), inputs(), Work(monkeypatch)

    def function(q, k, v):
        if state.step < 4:
            state.step += 1
        return attend(q, k, v, 1 / state.step)

    list(calls(fuse(function), *qkv, count=9))
    assert (work.traces, work.compiles) == (5, 1)


def test_a_mod_with_state():
    widths, qkv = [], inputs()

    def mask(b, h, i, j):
        widths.append(len(widths) + 1)
        return j < widths[-1]

    for width in 1, 2, 3:
        want = flex_attention(*qkv, mask_mod=lambda b, h, i, j, width=width: j < width)
        assert flex_attention(*qkv, mask_mod=mask).equal(want)


def test_a_seed_set_inside_the_function():
    @fuse
    def function(q, k, v):
        torch.manual_seed(1)
        return nn.functional.dropout((q @ k.mT).softmax(-1)) @ v

    qkv = inputs()
    assert function(*qkv).equal(function(*qkv))


def _advancing_global():
    while True:
        advance_global()
        yield


REFUSED = {
    "can't keep a tensor": [
        lambda x, q: setattr(x, "cache", q * 2),
        lambda x, q: setattr(x, "cache", {"keys": [q * 2]}),
        lambda x, q: x.log.append((1, q.mT)),
        lambda x, q: x.table.setdefault("keys", q + 1),
        lambda x, q: x.table.update(keys=q + 1),
        lambda x, q: setattr(q, "doubled", q * 2),
        lambda x, q: x.register_buffer("mask", torch.ones(3)),
    ],
    "can't keep a function": [lambda x, q: setattr(x, "later", lambda: STEP)],
    "would change one of the function's inputs": [
        lambda x, q: x.count.add_(1),
        lambda x, q: x.count.data.mul_(2),
        lambda x, q: x.count.view(1).__setitem__(0, 3),
        lambda x, q: x.count.float().zero_(),
        lambda x, q: next(x.tensors)[0].add_(1),
    ],
    "can't be set": [lambda x, q: setattr(x.count, "data", q)],
    "STEP: code that attnc can't follow": [lambda x, q: (next(x.advancing), STEP)],
    "needs the real object": [lambda x, q: b"".join(x.log) + bytes(x)],
}


@pytest.mark.parametrize(
    "message, change", [(message, x) for message, changes in REFUSED.items() for x in changes]
)
def test_what_is_refused(message, change):
    state = nn.Module()
    state.register_buffer("count", torch.ones(()))
    state.log, state.table = [], {}
    state.tensors, state.advancing = itertools.repeat(torch.ones(2)), _advancing_global()
    line = change.__code__.co_firstlineno
    with pytest.raises(attnc.UnsupportedError, match=rf"test_state\.py:{line}: .*{message}"):
        fuse(lambda q, k, v: (change(state, q), attend(q, k, v))[1])(*inputs())
    assert state.count == 1
