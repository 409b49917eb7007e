"""vLLM on attnc's interpreter, against Transformers' eager attention."""

import pytest
import torch
import transformers as hf
from engine_checks import (
    CONFIGS,
    GROUPED,
    LONG,
    PROMPTS,
    SIZES,
    TOLERANCE,
    build,
    generate,
    layers_of,
    worst_gap,
)


@pytest.fixture
def steps(vllm, monkeypatch):
    """For each step, each request's queries and keys."""
    from attnc.vllm._common import Builder

    seen, original = [], Builder.requests

    def requests(builder, step):
        seen.append(
            list(zip(step.query_start_loc.diff().tolist(), step.seq_lens.tolist(), strict=True))
        )
        return original(builder, step)

    monkeypatch.setattr(Builder, "requests", requests)
    return seen


@pytest.mark.parametrize("name", CONFIGS)
def test_a_decoder_matches_eager_and_compiles_only_as_it_starts(
    start, compiled, steps, monkeypatch, name
):
    if name == "sinks":  # its experts are zero
        monkeypatch.setattr(
            "vllm.model_executor.models.gpt_oss.MLPBlock.forward", lambda _, x: x * 0
        )
    model = build(CONFIGS[name]())
    engine = start(model)
    assert compiled
    compiled.clear()
    steps.clear()
    results = generate(engine, PROMPTS) + generate(engine, [[*LONG[:200], 1, 2]], 2)
    assert worst_gap(results, model) < TOLERANCE
    assert any(min(step)[0] == 1 and 64 < max(step)[0] < max(step)[1] for step in steps)
    assert results[-1].num_cached_tokens >= 64
    assert not compiled


def test_a_latent_context_is_taken_in_slices(start, compiled, monkeypatch):
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    room = "determine_chunked_prefill_workspace_size"
    monkeypatch.setattr(MLACommonMetadataBuilder, room, staticmethod(lambda config: 80))
    model = build(CONFIGS["latent"]())
    engine = start(model, max_num_batched_tokens=200, long_prefill_token_threshold=90)
    compiled.clear()
    assert worst_gap(generate(engine, [LONG, LONG[::-1][:200]], 2), model) < TOLERANCE
    assert not compiled


@pytest.mark.parametrize(
    ("name", "codes", "tolerance"),
    [("plain", "fp8", 0.2), ("plain", "fp8_e5m2", 0.4), ("latent", "fp8", 0.1)],
)
def test_an_fp8_cache_is_close(start, compiled, name, codes, tolerance):
    model = build(CONFIGS[name]())
    engine = start(model, kv_cache_dtype=codes)
    compiled.clear()
    for layer in layers_of(engine):  # as a checkpoint would
        assert layer.kv_cache.itemsize == 1
        layer._k_scale.fill_(0.03)
        layer._v_scale.fill_(0.2)
    assert worst_gap(generate(engine, PROMPTS[:2], 3), model) < tolerance
    assert not compiled


@pytest.mark.parametrize("name", ["plain", "latent"])
def test_drafts_are_checked_together(start, compiled, steps, name):
    model = build(CONFIGS[name]())
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    engine = start(model, speculative_config=drafts)
    compiled.clear()
    every = list(range(256))  # so that any new token has been seen
    assert worst_gap(generate(engine, [every, [5, 6, 7]]), model) < TOLERANCE
    assert any(queries == 4 and keys > len(every) for step in steps for queries, keys in step)
    assert not compiled


def test_a_draft_model_runs_on_attnc_too(start, compiled, steps, tmp_path):
    """It is the model itself, so a draft that is rejected shows a fault in its attention."""
    model = build(CONFIGS["plain"]())
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    engine = start(model, speculative_config=drafts | {"attention_backend": "CUSTOM"})
    assert [type(layer.impl).__name__ for layer in layers_of(engine)] == ["PagedImpl"] * 4
    compiled.clear()
    steps.clear()
    assert worst_gap(generate(engine, [LONG[:40]], 7), model) < TOLERANCE
    assert {keys for ((queries, keys),) in steps if queries == 3} == {43, 46}
    assert not compiled


def test_a_model_of_transformers_sets_its_scale_as_it_runs(start):
    model = build(hf.GraniteConfig(**GROUPED, attention_multiplier=0.03))
    engine = start(model, model_impl="transformers")
    model.model.do_not_compile = True  # vLLM has changed its class
    assert worst_gap(generate(engine, [LONG[:40]], 2), model) < TOLERANCE


def test_the_compiled_model_calls_attention_between_its_pieces(vllm, start, compiled):
    from vllm.compilation.counter import compilation_counter

    if torch.__version__ < "2.14" and not vllm.__version__.startswith("0.26."):
        pytest.skip("this vLLM's compiler needs a later PyTorch")
    model, before = build(CONFIGS["plain"]()), compilation_counter.num_piecewise_graphs_seen
    pieces = {
        "custom_ops": ["none"],
        "mode": "VLLM_COMPILE",
        "backend": "eager",
        "compile_sizes": [],
    }
    engine = start(model, enforce_eager=False, compilation_config=pieces)
    compiled.clear()
    assert worst_gap(generate(engine, PROMPTS[:2], 3), model) < TOLERANCE
    assert compilation_counter.num_piecewise_graphs_seen - before == 5
    assert not compiled


ENCODERS = {
    "plain": lambda: hf.BertConfig(**SIZES),
    "window": lambda: hf.ModernBertConfig(**SIZES, local_attention=8, pad_token_id=0),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_matches_eager(start, compiled, tmp_path, name):
    model = build(ENCODERS[name](), hf.AutoModel)
    hf.BertTokenizer().save_pretrained(tmp_path)  # pooling wants one, even for token ids
    whole = {"enable_chunked_prefill": False, "enable_prefix_caching": False}
    pooling = {
        "runner": "pooling",
        "pooler_config": {"task": "token_embed"},
        "skip_tokenizer_init": False,
    }
    engine = start(model, max_num_batched_tokens=512, **whole, **pooling)
    compiled.clear()
    for prompts in PROMPTS, [LONG], [[5]], [[5, 6]]:
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.encode(given, pooling_task="token_embed", use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            want = model.float()(torch.tensor([prompt])).last_hidden_state[0]
            gaps = result.outputs.data - torch.nn.functional.normalize(want)
            assert gaps.norm(dim=-1).max() < 0.03
    assert not compiled
