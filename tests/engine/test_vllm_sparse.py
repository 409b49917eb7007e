"""Sparse MLA. vLLM's indexer needs a GPU, so both sides choose by one rule of the positions."""

import pytest
import torch
import transformers as hf
from engine_checks import (
    LATENT,
    LONG,
    PROMPTS,
    TOLERANCE,
    build,
    generate,
    layers_of,
    runner_of,
    worst_gap,
)

from attnc._handles import MANY_LISTS

COUNT = 32
INDEXER = {"index_topk": COUNT, "index_n_heads": 2, "index_head_dim": 128, "q_lora_rank": 64}


def chosen(positions):
    """Each token's own key and some earlier ones, in no order, and then -1."""
    keys, own = torch.arange(320), positions[:, None]
    merit = ((keys * 37 + own * 11) % 331).where(keys != own, 400).where(keys <= own, -1)
    best = merit.topk(COUNT)
    return best.indices.where(best.values >= 0, -1).int()


@pytest.fixture
def model(vllm, monkeypatch):
    def ours(indexer, hidden_states, qr, positions, rotary):
        indexer.topk_indices_buffer[: len(positions)] = chosen(positions)

    def theirs(indexer, hidden_states, **_):
        return chosen(torch.arange(hidden_states.shape[1]))[None]

    monkeypatch.setattr("vllm.model_executor.models.deepseek_v2.Indexer.forward", ours)
    builder = "vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadataBuilder"
    monkeypatch.setattr(f"{builder}.build", lambda *_, **__: None)
    model = build(hf.DeepseekV32Config(**LATENT | INDEXER))
    monkeypatch.setattr(type(model.model.layers[0].self_attn.indexer), "forward", theirs)
    return model


@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_it_matches_eager_and_compiles_only_as_it_starts(start, compiled, model, cache):
    engine = start(model, block_size=64, kv_cache_dtype=cache, max_num_batched_tokens=48)
    assert [type(layer.impl).__name__ for layer in layers_of(engine)] == ["SparseImpl"] * 2
    assert layers_of(engine)[0].kv_cache.shape[-1] == (576 if cache == "auto" else 656)
    compiled.clear()
    results = generate(engine, [PROMPTS[0], LONG[:70]], 3) + generate(engine, [LONG[:66]], 2)
    assert worst_gap(results, model) < TOLERANCE
    assert results[-1].num_cached_tokens == 64
    assert not compiled


class Layer:
    """Has two requests of 128 tokens in its cache, and tables that it changes in place."""

    def __init__(self, engine):
        self.layer, groups = layers_of(engine)[0], runner_of(engine).attn_groups
        group = next(x for own in groups for x in own if self.layer.layer_name in x.layer_names)
        self.builder, self.impl = group.get_metadata_builder(0), self.layer.impl
        self.pages, self.starts = torch.tensor([[4, 1], [2, 3]]).int(), torch.zeros(3).int()
        self.q, self.k = torch.randn(2, 128, 4, 576).bfloat16(), torch.randn(2, 128, 576).bfloat16()
        slots = (self.pages[..., None] * 64 + torch.arange(64)).flatten()
        latents, rotary = self.k.flatten(0, 1).split([512, 64], -1)
        self.impl.do_kv_cache_update(
            latents, rotary[:, None], self.layer.kv_cache, slots, "auto", 1
        )

    def step(self, *positions):
        """For the queries at these positions of each request: those, their step, and the result."""
        from vllm.v1.attention.backend import CommonAttentionMetadata

        self.starts[1:] = torch.tensor([len(x) for x in positions]).cumsum(0)
        requests = torch.arange(2).repeat_interleave(self.starts.diff())
        own = torch.tensor([*positions[0], *positions[1]])
        lists = self.impl.topk_indices_buffer[: len(own)].copy_(chosen(own))
        q, keys = self.q[requests, own], self.k[requests[:, None], lists].float()
        scores = (q.float() @ keys.mT * self.impl.scale).masked_fill(lists[:, None] < 0, -torch.inf)
        described = CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=self.starts.clone(),
            seq_lens=torch.tensor([128, 128]).int(),
            num_reqs=2,
            num_actual_tokens=len(q),
            max_query_len=len(q),
            max_seq_len=128,
            block_table_tensor=self.pages,
            slot_mapping=None,
        )
        return q, self.builder.build(0, described), scores.softmax(-1) @ keys[..., :512]

    def attend(self, q, step):
        return self.impl.forward_mqa(q, self.layer.kv_cache, step, self.layer)[0]


def test_one_layer_replayed_and_with_many_tokens(vllm, start, compiled, model):
    layer = Layer(start(model, block_size=64, max_num_batched_tokens=MANY_LISTS))
    compiled.clear()

    _, captured, _ = layer.step([0, 1, 2], [0])
    q, step, want = layer.step([127], [5, 70, 71])
    out = layer.attend(q, captured)  # as a CUDA graph would, it reads the first step's tensors
    assert ((out - want).norm(dim=-1) < 0.01 * want.norm(dim=-1)).all()

    slots = torch.full((MANY_LISTS, COUNT), -1).int()
    slots[0] = layer.pages[0][(keys := chosen(torch.tensor([127]))[0]) // 64] * 64 + keys % 64
    many = layer.impl.attend(q[:1].expand(MANY_LISTS, -1, -1), layer.layer.kv_cache, slots)
    assert (many[0] - want[0]).norm() < 0.01 * want[0].norm()
    assert not many[1:].any()
    assert not compiled

    if not vllm.__version__.startswith("0.26."):  # on a GPU, a class of its own calls the back end
        from vllm.models.deepseek_v32.attention import DeepseekV32Attention as OnGpu

        assert not OnGpu._use_sparse_mha(layer.layer, step)
        parts = q.split([512, 64], -1)
        assert OnGpu._forward_sparse_mqa(layer.layer, parts, layer.layer.kv_cache, step).equal(out)


def test_what_it_cannot_serve_is_declined():
    from attnc.vllm._sparse import SparseBackend

    reason = SparseBackend.supports_combination
    assert reason(576, torch.bfloat16, "fp8_ds_mla") is None
    assert "--kv-cache-dtype fp8_ds_mla" in reason(576, torch.bfloat16, "fp8")
    assert "bfloat16" in reason(576, torch.float16, "fp8_ds_mla")
    assert not SparseBackend.supports_batch_invariance()
    assert "576" in reason(512, torch.bfloat16, "fp8_ds_mla")
