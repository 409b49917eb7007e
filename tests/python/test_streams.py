"""Threads, streams, graph capture and the workspace."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attention_checks import assert_rows_near, check, randn, random_inputs, reference, sdpa


def test_threads_compile_and_run_at_once(device):
    inputs = [random_inputs(device, 1, 2, 100 + n, 100, 64) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda operands: sdpa(*operands), inputs))
    for operands, out in zip(inputs, outs, strict=True):
        assert_rows_near(out, reference(*operands)[0])


def test_overlapping_streams_repeat_bit_for_bit(cuda):
    inputs = [random_inputs(cuda, 4, 8, 900 + n, 900, 64) for n in range(4)]
    torch.cuda.synchronize()

    def work(operands):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [sdpa(*operands, is_causal=True) for _ in range(30)]
            torch.cuda.current_stream().synchronize()
        return outs

    with ThreadPoolExecutor(4) as pool:
        for operands, outs in zip(inputs, pool.map(work, inputs), strict=True):
            assert_rows_near(outs[0], reference(*operands, is_causal=True)[0])
            assert all(torch.equal(out, outs[0]) for out in outs)


def test_each_call_waits_for_the_one_that_makes_its_input(cuda):
    q, k, v = random_inputs(cuda, 4, 8, 1000, 1000, 64)
    eager = patient = v
    for _ in range(6):
        eager = sdpa(q, k, eager, is_causal=True)
    for _ in range(6):
        patient = sdpa(q, k, patient, is_causal=True)
        torch.cuda.synchronize()
    assert torch.equal(eager, patient)


def test_first_call_inside_graph_capture(cuda):
    _, k, v = random_inputs(cuda, 1, 3, 333, 333, 48)
    q = randn(cuda, 1, 3, 333, 49)[..., 1:]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sdpa(q, k, v, is_causal=True)
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert_rows_near(out, reference(q, k, v, is_causal=True)[0])


@pytest.mark.parametrize("byte", [0xFF, 0x01])
def test_workspace_and_output_may_arrive_dirty(cuda, byte, monkeypatch):
    def dirty(allocate):
        def allocate_dirty(*arguments, **options):
            tensor = allocate(*arguments, **options)
            tensor.untyped_storage().fill_(byte)
            return tensor

        return allocate_dirty

    for name in "new_empty", "new_empty_strided":
        monkeypatch.setattr(torch.Tensor, name, dirty(getattr(torch.Tensor, name)))
    check(*random_inputs(cuda, 8, 8, 600, 600, 64), is_causal=True)
    check(*random_inputs(cuda, 1, 2, 131, 131, 36))


def test_memory_beyond_the_output_is_not_quadratic(cuda):
    q, k, v = random_inputs(cuda, 1, 1, 1 << 17, 1 << 17, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sdpa(q, k, v, is_causal=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + (1 << 20)
    assert_rows_near(out[..., -1:, :], reference(q[..., -1:, :], k, v)[0])
