"""The benchmark's suites at small sizes on the CPU, with mock peers and an invented clock."""

import json
import math
import sys
from dataclasses import replace

import mock_peers
import pytest
import torch

from benchmarks import compiling, contest, peers, timing
from benchmarks.cli import COMMANDS
from benchmarks.contest import Contender, Problem, Suite, first_call
from benchmarks.suites import SUITES, drawn, mods

DENSE = {"batch": 2, "heads": 4, "kv_heads": 2, "seq": 96}
DECODE = {"lengths": [70, 9], "heads": 4, "kv_heads": 2, "cold_bytes": 1e5}
PREFILL = {"batch": 2, "length": 160, "heads": 8}
INDEXER = {"heads": 4, "count": 9, "keys": 64, "size": 32}


@pytest.fixture(autouse=True)
def mocks(monkeypatch):
    for name, module in mock_peers.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield
    sys.modules.pop("benchmarks.peers.fa4_mods", None)
    vars(peers).pop("fa4_mods", None)


def small(suite, case, **sizes):
    return replace(SUITES[suite].cases[case], **sizes)


def assert_tells_right_from_wrong(contender):
    call, result = first_call(contender)
    assert contender.is_right(result) and contender.is_right(call()), contender.name
    factor = 1.3 if contender.name in peers.PEERS else 1.06
    off = (result[0], result[1] * factor, result[2]) if type(result) is tuple else result * factor
    assert not contender.is_right(off), contender.name


@pytest.mark.parametrize(
    "suite, case, sizes, names",
    [
        ("forward", "llama3-8b-512", DENSE, "attnc flash fa3 fa4"),
        ("forward", "deepseek-192-128", DENSE, "attnc fa3 fa4"),
        ("forward", "vit-577", DENSE, "attnc flash fa3 fa4"),
        ("fp8", "d128-s4096-causal", DENSE | {"kv_heads": 4}, "attnc fa3"),
        ("fp8", "int8-d128-full", DENSE, "int8_qk"),
        ("training", "llama3-8b-8k", DENSE, "attnc deterministic fa4"),
        ("greatest-score", "d64-s4096-causal", DENSE | {"kv_heads": 4}, "attnc plain"),
        ("float32", "d64-s4096-causal-forward", DENSE | {"kv_heads": 4}, "attnc"),
        ("float32", "d64-s4096-full-training", DENSE | {"kv_heads": 4}, "attnc"),
        ("sparse", "16-heads", {"count": 40, "queries": 3, "keys": 90}, "attnc"),
        ("indexer", "32-heads-top-512", INDEXER | {"queries": 64}, "attnc eager"),
        ("indexer", "fp8-decode", INDEXER | {"batch": 2}, "attnc eager"),
        ("variants", "causal", {"seq": 128}, "attnc plain fa3 fa4"),
        ("variants", "softcap", {"seq": 128}, "attnc fa3 fa4"),
        ("masks", "finfo-min", {"seq": 128}, "attnc plain fa3 fa4"),
        ("masks", "tril-buffer", {"seq": 128}, "attnc plain fa3 fa4"),
        ("masks", "finfo-min-tensor", {"seq": 128}, "attnc plain fa3 fa4"),
        ("variants-training", "alibi", {"seq": 128}, "attnc fa4"),
        ("graphs", "differential", {"seq": 64}, "attnc fa3 fa4"),
        ("decode", "b1-2k", DECODE | {"lengths": [32, 32]}, "attnc flash fa3 fa3 fa4"),
        ("decode", "speculative-4", DECODE, "attnc fa3 fa3 fa4"),
        ("decode", "fp8-cache", DECODE, "attnc fa3 fa3"),
        ("decode", "mla-16-heads", DECODE | {"kv_heads": 1}, "attnc fa3 fa3 flashmla"),
        ("formats", "int6", DECODE, "attnc"),
        ("prefill", "paged", PREFILL, "attnc plain fa3 fa3 fa4"),
        ("prefill", "packed", PREFILL, "attnc plain fa3 fa4"),
    ],
)
def test_each_contender_is_called_rightly_and_checked(suite, case, sizes, names):
    problem = small(suite, case, **sizes).problem("cpu")
    chosen = [x for x in problem.contenders if x.name in names.split()]
    assert sorted(x.name for x in chosen) == sorted(names.split())
    assert {x.name for x in chosen} <= {*SUITES[suite].own, *SUITES[suite].peers}
    for contender in chosen:
        assert_tells_right_from_wrong(contender)


@pytest.mark.parametrize("trains", [False, True])
def test_a_packed_case_tells_right_from_wrong(trains):
    shape = 1, 4, 2, 150, 64, 64
    ours, wrong = (
        drawn.Packed(*shape, causal, (70, 30, 50), trains).problem("cpu").contenders[0]
        for causal in (True, False)
    )
    assert ours.is_right(ours.prepare()()) and not ours.is_right(wrong.prepare()())


def test_a_seed_draws_its_own_shapes():
    first, again, other = (list(drawn.suite(True, seed).cases) for seed in (1, 1, 2))
    assert first == again and not set(first) & set(other)


@pytest.mark.parametrize("case", SUITES["variants"].cases)
def test_the_peers_forms_of_a_variant_match_the_pytorch_one(case):
    """Windows and documents end only beyond 1,024 tokens."""
    is_long = case in ("window", "window-and-first", "documents", "neighbourhood-2d")
    problem = small("variants", case, seq=1280 if is_long else 384).problem("cpu")
    chosen = [x for x in problem.contenders if x.name in ("fa3", "fa4")]
    assert chosen and all(x.is_right(first_call(x)[1]) for x in chosen)


def test_variants_count_the_visible_scores():
    for name, variant in mods.all_mods(256, "cpu").items():
        pairs = [(b, h) for b in range(mods.BATCH) for h in range(mods.HEADS)]
        visible = sum(variant.apply(torch.zeros(256, 256), *x).isfinite().sum() for x in pairs)
        assert variant.flops(256, "cpu") == 4 * mods.DIM * visible, name


@pytest.mark.parametrize(
    "suite, case, kv_heads, token_bytes",
    [
        ("decode", "speculative-4", 2, 1024),
        ("decode", "mla-16-heads", 1, 1152),
        ("decode", "fp8-cache", 2, 512),
        ("formats", "int6", 2, 416),
    ],
)
def test_decoding_counts_the_bytes_that_it_reads(suite, case, kv_heads, token_bytes):
    problem = small(suite, case, **DECODE | {"kv_heads": kv_heads}).problem("cpu")
    assert problem.work == pytest.approx(79 * token_bytes)


class Invented:
    """Each call returns its own time. One below zero is wrong, and an exception is raised."""

    def __init__(self, **ways):
        self.ways = ways

    def problem(self, device):
        def contender(name, way):
            def call():
                result = way.pop(0) if isinstance(way, list) else way
                if isinstance(result, Exception):
                    raise result
                return result

            return Contender(name.rstrip("_"), lambda: call, lambda result: result > 0)

        return Problem([contender(*x) for x in self.ways.items()], work=12e12)


@pytest.fixture
def report(monkeypatch):
    monkeypatch.setattr(contest, "race", lambda calls: {n: call() for n, call in calls.items()})

    def run(**cases):
        suite = Suite(cases, ("cudnn", "fa3", "fa4"), own=("attnc", "plain"))
        found, right = timing.time_suite(suite, list(cases), list(suite.peers), [], "cpu")
        return json.loads(json.dumps(found)), right

    return run


def test_the_summary_is_against_the_best_peer_of_each_case(report, capsys):
    found, right = report(
        a=Invented(attnc=1, plain=0.1, cudnn=12, fa3=8, fa3_=10, fa4=9),
        b=Invented(attnc=2, cudnn=1, fa4=4),
        alone=Invented(attnc=1),
    )
    assert right and found["figures"]["b"] == {"attnc": 6, "cudnn": 12, "fa4": 3}
    assert found["summary"]["best peer"] == {
        "geometric_mean": pytest.approx(2),
        "worst": 0.5,
        "worst_case": "b",
        "cases": {"a": {"ratio": 8, "over": "fa3"}, "b": {"ratio": 0.5, "over": "cudnn"}},
    }
    line = "attnc / best peer: geometric mean 2.000x over 2 cases, lowest 0.500x (b)"
    assert line in capsys.readouterr().out


def test_a_peer_that_is_missing_fails_or_is_wrong_gets_no_time(report, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", None)
    found, right = report(
        fails=Invented(attnc=1, cudnn=2, fa3=0.1, fa4=AssertionError()),
        wrong=Invented(attnc=1, cudnn=2, fa4=[-1]),
        later=Invented(attnc=1, cudnn=2, fa4=[0.1, 0.1, -1]),
    )
    assert right and list(found["summary"]) == ["cudnn", "best peer"]
    assert found["summary"]["best peer"]["worst"] == 2
    assert list(found["figures"]["fails"]) == ["attnc", "cudnn"]
    assert all(math.isnan(found["figures"][x]["fa4"]) for x in ("wrong", "later"))
    said = capsys.readouterr().err.splitlines()
    assert [x.strip() for x in said] == found["notes"]
    starts = "fa3 is left out", "fails: fa4 failed", "wrong: fa4 gave", "later: fa4 gave"
    assert all(x.startswith(start) for x, start in zip(found["notes"], starts, strict=True))


@pytest.mark.parametrize("ours", [-1, [1, 1, -1], RuntimeError("refused")])
def test_a_fault_of_attnc_fails_the_run_but_does_not_end_it(report, ours):
    found, right = report(bad=Invented(attnc=ours, cudnn=1), good=Invented(attnc=1, cudnn=1))
    assert not right and math.isnan(found["figures"]["bad"]["attnc"])
    assert list(found["summary"]["best peer"]["cases"]) == ["good"]


def test_compiling_calls_attnc_and_the_chosen_peers_once(monkeypatch):
    case = Invented(attnc=[1, 1], cudnn=[1, 1], fa4=[ValueError("no such size"), 1], flex=[1, 1])
    monkeypatch.setitem(SUITES, "forward", Suite({"a": case}, ("cudnn", "fa4")))
    jobs = compiling.jobs(["forward"], ["flex", "fa4"])
    assert [compiling.call_once(x, "cpu") for x in jobs] == ["ValueError: no such size", None]
    assert [len(left) for left in case.ways.values()] == [1, 2, 1, 2]


def test_each_suite_has_a_command():
    assert list(SUITES) == [name for name, (module, _) in COMMANDS.items() if module == "timing"]
