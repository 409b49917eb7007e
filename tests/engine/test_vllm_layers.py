"""One layer of a started engine, given steps that the test makes: what only a GPU's would give."""

import pytest
import torch
from engine_checks import CONFIGS, build, layers_of, runner_of
from torch.utils._python_dispatch import TorchDispatchMode

from attnc.torch._eager.launcher import Launcher

PAGE, WIDTH, ROOM = 16, 20, 4  # the tokens of a page, the pages of a request, and the requests


class Layer:
    """Has random queries and keys for each position of each request, and the keys in its cache."""

    def __init__(self, engine):
        self.layer, runner = layers_of(engine)[0], runner_of(engine)
        self.builder = runner.attn_groups[0][0].get_metadata_builder(0)
        self.is_latent, impl = self.layer.attn_backend.is_mla(), self.layer.impl
        self.starts, self.lengths = torch.zeros(ROOM + 1).int(), torch.zeros(ROOM).int()
        self.pages = torch.zeros(ROOM, WIDTH).int()
        self._own = torch.randperm(ROOM * WIDTH).view(ROOM, WIDTH).int() + 1
        slots = (self._own[..., None] * PAGE + torch.arange(PAGE)).flatten()

        def rows(heads):
            return torch.randn(ROOM, WIDTH * PAGE, heads, impl.head_size).bfloat16()

        self.q, self.k = rows(impl.num_heads), rows(self.layer.num_kv_heads)
        cache = self.layer.kv_cache
        if self.is_latent:
            self.v, rotary = self.k.split([impl.rank, impl.head_size - impl.rank], -1)
            new = self.v.flatten(0, 2), rotary.flatten(0, 1)
            impl.do_kv_cache_update(*new, cache, slots, "auto", self.layer._k_scale)
        else:
            self.v = rows(impl.num_kv_heads)
            new = self.k.flatten(0, 1), self.v.flatten(0, 1)
            impl.do_kv_cache_update(self.layer, *new, cache, slots)

    def place(self, spans):
        """Fills the tables in place and pads them, and gives the queries.

        A span is a request, and the first and the end of its queries' positions.
        """
        self.lengths.zero_()
        self.pages.fill_(-1)
        for n, (request, first, end) in enumerate(spans):
            self.starts[n + 1 :] = self.starts[n] + end - first
            self.lengths[n], self.pages[n] = end, self._own[request]
        return torch.cat([self.q[request, first:end] for request, first, end in spans])

    def described(self, tokens, causal=True):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        return CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=self.starts.clone(),
            seq_lens=self.lengths,
            seq_lens_cpu_upper_bound=self.lengths.clone(),
            num_reqs=ROOM,
            num_actual_tokens=tokens,
            max_query_len=int(self.starts.diff().max()),
            max_seq_len=int(self.lengths.max()),
            block_table_tensor=self.pages,
            slot_mapping=None,
            causal=causal,
        )

    def attend(self, q, step):
        layer = self.layer
        if self.is_latent:
            assert step.num_decode_tokens == len(q)
            return layer.impl.forward_mqa(q, layer.kv_cache, step, layer)[0]
        out = torch.empty_like(q)
        assert layer.impl.forward(layer, q, None, None, layer.kv_cache, step, out) is out
        return out

    def run(self, *spans, causal=True):
        q = self.place(spans)
        return self.attend(q, self.builder.build(0, self.described(len(q), causal)))

    def check(self, out, spans, causal=True):
        want = []
        for request, first, end in spans:
            q, k, v = (x[request, :end].float().transpose(0, 1) for x in (self.q, self.k, self.v))
            whole = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=self.layer.impl.scale, enable_gqa=True
            )
            want.append(whole.transpose(0, 1)[first:])
        want = torch.cat(want)
        assert ((out[: len(want)] - want).norm(dim=-1) < 0.02 * want.norm(dim=-1)).all()
        assert not out[len(want) :].any()


class OnlyViews(TorchDispatchMode):
    """Any other op of PyTorch's would be a copy, or a read that a CUDA graph can't capture."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.is_view or op.__name__.startswith("empty"), op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "captured", "replayed"),
    [
        ("plain", 1, [(2, 299, 300), (0, 4, 5)]),
        ("plain", 25, [(1, 99, 100), (3, 200, 290), (0, 0, 3)]),
        ("latent", 4, [(2, 296, 300), (0, 13, 17), (1, 0, 4)]),
    ],
)
def test_captured_launches_are_right_for_later_tables(start, monkeypatch, name, captured, replayed):
    """As in a full CUDA graph, no Python runs again: only the tensors' contents change."""
    layer = Layer(start(build(CONFIGS[name]())))
    q = layer.place([(0, 0, captured)] * ROOM)
    step = layer.builder.build_for_cudagraph_capture(layer.described(len(q)))
    launches, launch = [], Launcher.launch
    monkeypatch.setattr(Launcher, "launch", lambda *x: launches.append(x) or launch(*x))
    with OnlyViews():
        out = layer.attend(q, step)
    (call,) = launches

    real = layer.place(replayed)
    q.fill_(torch.nan)[: len(real)] = real
    allocated = launch(*call)
    assert len(allocated) == layer.is_latent  # vLLM projects that result into its own output
    layer.check(allocated[0] if allocated else out, replayed)


def test_a_decoder_may_look_ahead(start, compiled):
    layer = Layer(start(build(CONFIGS["plain"]()), attention_config={"use_non_causal": True}))
    compiled.clear()
    spans = (0, 30, 38), (1, 100, 108)
    layer.check(layer.run(*spans, causal=False), spans, causal=False)
    assert not compiled


@pytest.mark.parametrize("name", ["plain", "latent"])
def test_batch_invariant_mode_gives_the_same_bits(vllm, start, compiled, monkeypatch, name):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM would replace some of PyTorch's kernels for good, and the layer calls none of them.
    package = "layers" if vllm.__version__.startswith("0.26.") else "determinism"
    monkeypatch.setattr(
        f"vllm.model_executor.{package}.batch_invariant.init_batch_invariance", list
    )
    layer = Layer(start(build(CONFIGS[name]())))
    compiled.clear()
    whole = layer.run((0, 0, 300))
    layer.check(whole, [(0, 0, 300)])
    assert layer.run((1, 9, 10), (0, 0, 300), (2, 0, 70))[1:301].equal(whole)
    assert layer.run((0, 299, 300)).equal(layer.run((0, 299, 300), (1, 100, 200))[:1])
    chunks = [layer.run((0, first, end)) for first, end in [(0, 75), (75, 299), (299, 300)]]
    assert torch.cat(chunks).equal(whole)
    assert not compiled
