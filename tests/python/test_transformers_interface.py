"""Which calls a model's layers make, what they compile and wait for, and what they refuse."""

import sys

import pytest
import torch
import transformers
from test_transformers import LENGTH, assert_rows_close, generated, padding, pair, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

import attnc
from attnc import _handles
from attnc.torch._trace import cache
from attnc.transformers import UNRELATED_OPTIONS, _attention, attention, make_mask
from benchmarks.cli import main as bench


@pytest.fixture
def calls(monkeypatch):
    """The name of each function that a layer calls, and whether it had a mask_mod."""
    seen = []

    def spy(name):
        function = getattr(_attention, name)

        def call(*args, **kwargs):
            seen.append((name, kwargs.get("mask_mod") is not None))
            return function(*args, **kwargs)

        monkeypatch.setattr(_attention, name, call)

    for name in "scaled_dot_product_attention", "flash_attn_func", "flash_attn_with_kvcache":
        spy(name)
    return seen


@pytest.mark.parametrize(
    ("side", "kind", "first", "traced_steps"),
    [
        ("none", "dynamic", ("scaled_dot_product_attention", False), False),
        ("none", "static", ("scaled_dot_product_attention", False), False),
        ("left", "dynamic", ("flash_attn_func", True), False),
        ("right", "dynamic", ("flash_attn_func", True), True),
        ("left", "static", ("flash_attn_func", True), True),
    ],
)
def test_generation_makes_the_cheapest_calls(calls, side, kind, first, traced_steps):
    model, _ = pair("llama", "cpu", num_hidden_layers=1)
    generated(model, tokens("cpu"), padding(side, "cpu"), 3, cache_implementation=kind)
    assert calls == [first, *2 * [("flash_attn_with_kvcache", traced_steps)]]


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_new_lengths_cost_no_trace_or_compile(device, side, kind, monkeypatch):
    model, _ = pair("gemma2", device)
    generated(model, tokens(device), padding(side, device), 3, cache_implementation=kind)
    compiles = _handles.compile_attention.cache_info().misses
    monkeypatch.setattr(cache, "trace_call", lambda *_, **__: pytest.fail("it traced again"))
    ids, keep = tokens(device, length=91), padding(side, device, 91)
    generated(model, ids, keep, 9, cache_implementation=kind)
    assert _handles.compile_attention.cache_info().misses == compiles > 0


def test_no_tensor_has_an_element_for_each_score():
    length, sizes = 500, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, _ = pair("gemma2", "cpu")
    ids, positions = tokens("cpu", length=length), torch.arange(length)[None] % 200
    with torch.no_grad(), Watch():
        model(ids, attention_mask=padding("both", "cpu", length))
        model(ids, position_ids=positions, use_cache=False)
    assert ids.numel() < max(sizes) < length**2


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_host_reads_no_more_tensors_than_for_sdpa(name, kind, monkeypatch):
    model, _ = pair(name, "cpu")
    ids, keep, reads = tokens("cpu"), padding("left", "cpu"), []
    for method in "cpu", "item", "tolist", "__bool__", "__int__":

        def counted(tensor, method=method, original=getattr(torch.Tensor, method)):  # noqa: B008
            # What `_simplified` tests is its copy on the host.
            if method == "cpu" or sys._getframe(1).f_code.co_name != "_simplified":
                reads.append(model.config._attn_implementation)
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, method, counted)
    for implementation in "attnc", "sdpa":
        model.set_attn_implementation(implementation)
        generated(model, ids, keep, 4, cache_implementation=kind)
    assert 0 < reads.count("attnc") <= reads.count("sdpa")


def operands(device, queries, keys):
    return [torch.randn(2, 2, n, 16, device=device).half() for n in (queries, keys, keys)]


def reference(q, k, v, visible):
    out = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), visible)
    return out.transpose(1, 2)


def functions(device):
    overlay = getattr(
        masking_utils, "blockwise_overlay", masking_utils.packed_sequence_mask_function
    )
    blocks = (torch.arange(120, device=device) // 10 % 3 - 1).expand(2, -1)
    window = masking_utils.sliding_window_causal_mask_function(9)
    return {
        "causal": masking_utils.causal_mask_function,
        "around": masking_utils.sliding_window_bidirectional_mask_function(5),
        "chunks": masking_utils.chunked_causal_mask_function(16, torch.tensor([0, 3]).to(device)),
        "images": masking_utils.or_masks(window, overlay(blocks)),
        "own": masking_utils.and_masks(window, lambda b, h, i, j: (i - j) % 2 == 0),
    }


@pytest.mark.parametrize(
    ("queries", "keys", "q_offset", "kv_offset"),
    [(70, 70, 0, 0), (3, 40, 57, 20), (3, 90, torch.tensor(30), 0), (20, 20, 2, 0)],
    ids=["prefill", "slid", "static", "ahead"],
)
@pytest.mark.parametrize("name", list(functions("cpu")))
def test_a_mask_means_what_the_dense_one_does(device, name, queries, keys, q_offset, kv_offset):
    keep = torch.rand(2, 110, device=device) < 0.9
    on_device = isinstance(q_offset, torch.Tensor)
    offset = q_offset.to(device, copy=True) if on_device else q_offset
    given = 2, queries, keys, offset, kv_offset, functions(device)[name], keep
    visible = masking_utils.sdpa_mask(*given, allow_is_causal_skip=False, device=device)
    mask = make_mask(*given, device=device)
    offset += queries  # as a static cache does before the layer's attention
    q, k, v = operands(device, queries, keys)
    assert_rows_close(attention(None, q, k, v, mask)[0], reference(q, k, v, visible))


@pytest.mark.parametrize("causal", [False, True])
def test_a_layer_with_no_mask_has_its_options_applied(device, causal):
    q, k, v = operands(device, 70, 70)
    behind = torch.arange(70, device=device)[:, None] - torch.arange(70, device=device)
    visible = (behind.abs() < 6) & ((behind >= 0) | (not causal))
    out, _ = attention(None, q[:1], k, v, None, is_causal=causal, sliding_window=6)
    assert_rows_close(out, reference(q[:1], k, v, visible))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"output_attentions": True}, "never stores the attention weights"),
        ({"head_mask": torch.ones(2, 4)}, "applies no head mask"),
        ({"read_index": [torch.zeros(1)]}, "continuous batching"),
        ({"temperature": 0.0}, "passed temperature .*UNRELATED_OPTIONS"),
        ({"attention_mask": torch.ones(2, 1, LENGTH, 5).bool()}, "must broadcast to the scores"),
        ({"attention_mask": torch.ones(2, 1, LENGTH, LENGTH).long()}, "must hold floats"),
        ({"attention_mask": torch.ones(3, LENGTH)}, r"it must be \[2, keys\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 2 * LENGTH])}, "cu_seq_lens_k must be a tensor"),
    ],
)
def test_an_option_is_refused_with_its_reason(option, message):
    with pytest.raises(attnc.Error, match=message):
        pair("llama", "cpu")[0](tokens("cpu"), **option)


def test_a_program_may_declare_an_option_unrelated(request):
    request.addfinalizer(lambda: UNRELATED_OPTIONS.remove("task"))
    UNRELATED_OPTIONS.add("task")
    model, ids = pair("llama", "cpu")[0], tokens("cpu")
    assert model(ids, task=3, output_attentions=False).logits.equal(model(ids).logits)


def test_float32_is_refused():
    with pytest.raises(attnc.UnsupportedError, match=r"load it with dtype=torch\.bfloat16"):
        pair("llama", "cpu")[0].float()(tokens("cpu"))


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(attnc.InvalidArgumentError, match=r"8 keys, but this layer has 2, 8 and 9"):
        attention(None, *operands("cpu", 8, 9), make_mask(2, 8, 8))


def test_a_mask_follows_its_layer_to_another_device():
    mask = make_mask(2, 1, LENGTH, LENGTH - 1, attention_mask=padding("left", "cpu"))
    moved = mask.to("meta")
    assert mask.to("cpu") is mask and moved.keep.is_meta and moved.left_pads.is_meta


def test_the_benchmark_runs_and_finds_a_dropped_option(monkeypatch, capsys):
    def run(*cases):
        sizes = "--device cpu --tiny --tokens 80 --layers 2 --new-tokens 3 --rounds 1"
        flags = [*sizes.split(), "--contenders", "attnc", "sdpa", "eager", "--cases", *cases]
        return bench(["models", *flags]), capsys.readouterr().out

    failed, table = run("*")
    assert not failed and "WRONG" not in table and table.count("x the best peer") == 7

    def careless(*args, softcap=None, s_aux=None, **kwargs):
        return attention(*args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "attnc", careless)
    failed, table = run("g*")
    assert failed and table.count("WRONG") == 2


def test_a_private_copy_of_a_config_is_switched_too():
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.XCLIPConfig(text_config=sizes, vision_config=sizes)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for name in "attnc", "eager":
        model.set_attn_implementation(name)
        assert model.mit.encoder.layers[0].self_attn.config._attn_implementation == name
