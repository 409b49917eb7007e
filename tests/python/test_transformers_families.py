"""A sample of tools/families, and the models that are refused or that use their mask."""

import copy

import pytest
import torch
import transformers
from test_transformers import (
    DECODER,
    assert_generates,
    assert_rows_close,
    compare,
    padding,
    pair,
    tokens,
)
from test_transformers_interface import operands, reference
from transformers import masking_utils

import attnc
from attnc.transformers import Mask, attention, make_mask
from families import configs
from families.building import model_class
from families.models import check

GENERATES, ENCODES = "whole, padded, dynamic, static, float16", "whole, padded, float16"


def known(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    return model_type


def assert_matches(model_type, calls):
    result = check(known(model_type))
    assert (result.verdict, result.note) == ("matches", calls)
    assert result.calls > 0 and not result.unreached


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "whisper"])
def test_a_common_family_matches_eager(model_type):
    assert_matches(model_type, GENERATES)


@pytest.mark.parametrize(
    ("model_type", "calls"),
    [
        ("gemma4_text", GENERATES),  # shares keys, and runs the last queries alone
        ("gemma3", GENERATES),  # an image's tokens see each other
        ("t5", GENERATES),
        ("deepseek_v32", GENERATES),  # chooses its keys
        ("bigbird_pegasus", GENERATES),  # its encoder has attention of its own
        ("inkling2_text", GENERATES.replace("float16", "autocast only")),  # a sink for each query
        ("modernbert", ENCODES),
        ("moonshine_streaming_encoder", ENCODES),  # has a window only where it has a mask
        ("phi4_multimodal_vision", "whole, float16"),  # says is_causal, and passes no mask
        ("informer", "whole, float16"),  # counts on getting no mask
        ("sam", "whole, float16"),  # picks its encoder's layers from a table
    ],
)
def test_an_unusual_family_matches_eager(model_type, calls):
    assert_matches(model_type, calls)


def without(option):
    return lambda *args, **options: attention(*args, **options | {option: None})


@pytest.mark.parametrize(
    ("model_type", "careless"),
    [
        ("gemma2", without("softcap")),
        ("gemma2", without("scaling")),
        ("gpt_oss", without("s_aux")),
        ("t5", without("position_bias")),
        ("bert", lambda layer, q, k, v, _, **options: attention(layer, q, k, v, **options)),
        ("mistral", lambda layer, q, k, v, *_, **__: attention(layer, q, k, v, is_causal=True)),
    ],
    ids=["softcap", "scale", "sinks", "bias", "padding", "window"],
)
def test_the_sweep_finds_what_is_dropped(model_type, careless, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "attnc", careless)
    result = check(model_type)
    assert result.verdict == "WRONG" and "is off by" in result.note


def small(model_type):
    return next(configs.candidates(model_type))()


@pytest.mark.parametrize(
    "model_type",
    ["deberta", "deberta-v2", "swinv2", "wavlm", "gpt_neo", "bloom", "sam_vision_model"],
)
def test_a_model_that_would_never_call_attnc_is_refused(model_type, tmp_path):
    kind, config = model_class(model_type), small(model_type)
    refused = pytest.raises(attnc.UnsupportedError, match=f"{kind.__name__} would never call attnc")
    with refused:
        kind._from_config(copy.deepcopy(config), attn_implementation="attnc")
    model = kind._from_config(config, attn_implementation="eager")
    model.save_pretrained(tmp_path)
    with refused:
        kind.from_pretrained(tmp_path, attn_implementation="attnc")
    with refused:
        model.set_attn_implementation("attnc")
    assert model.config._attn_implementation == "eager"


def test_attnc_for_one_part():
    parts = small("vit"), small("gpt_neo")
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    make = transformers.VisionEncoderDecoderModel._from_config
    for choice in "attnc", {"encoder": "attnc"}:
        model = make(copy.deepcopy(config), attn_implementation=choice)
        assert model.encoder.config._attn_implementation == "attnc"
    with pytest.raises(attnc.UnsupportedError, match="the parts of it that were given attnc"):
        make(config, attn_implementation={"decoder": "attnc"})


def test_a_module_that_says_is_causal_and_passes_no_mask(device):
    layer, (q, k, v) = torch.nn.Module(), operands(device, 70, 70)
    layer.is_causal = True
    assert_rows_close(attention(layer, q, k, v, None)[0], reference(q, k, v, None))


def gemma4(device):
    layers = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
    sizes = {"global_head_dim": 32, "vocab_size_per_layer_input": 64, "sliding_window": 12}
    settings = (
        DECODER | layers | sizes | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
    )
    ours, eager = pair(known("gemma4_text"), device, **settings)
    for model in ours, eager:  # its scale is 1, which float16 alone would show
        for name, weight in model.named_parameters():
            if name.endswith("q_norm.weight"):
                weight.data.fill_(0.25)
    return ours, eager


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_4_generates_with_shared_keys(device, cache, monkeypatch):
    monkeypatch.setattr(Mask, "dense", lambda _: pytest.fail("it built a dense mask"))
    ids, keep = tokens(device), padding("left", device)
    assert_generates(gemma4(device), ids, keep, count=3, cache_implementation=cache)


@pytest.mark.parametrize("kept", [0, 5])
def test_gemma_4_trains_with_shared_keys(device, kept):
    inputs = {"input_ids": tokens(device), "attention_mask": padding("left", device)}
    compare(gemma4(device), (slice(None), slice(-5, None)), logits_to_keep=kept, **inputs)


def masks(device):
    window = masking_utils.sliding_window_causal_mask_function(9)
    given = 2, 70, 70, 0, 0, window, padding("right", device, 70).bool()
    options = {"dtype": torch.float16, "device": device}
    return make_mask(*given, **options), masking_utils.eager_mask(*given, **options)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.ones(70) + x,
        lambda x: 1 - x,
        lambda x: x == 0,
        lambda x: x[:, 0, ::2],
        lambda x: x[:, :, :5],
        lambda x: torch.cat([x, x], dim=-1),
        lambda x: x.to(torch.float32).expand(-1, 3, -1, -1),
    ],
)
def test_a_mask_acts_as_eager_attentions(use):
    ours, theirs = masks("cpu")
    assert (ours.dtype, ours.device, ours.size()) == (theirs.dtype, theirs.device, theirs.size())
    assert ours.built is None and use(ours).equal(use(theirs))


def test_what_a_model_writes_to_its_mask_is_applied(device):
    (ours, theirs), (q, k, v) = masks(device), operands(device, 70, 70)
    for mask in ours, theirs:
        mask[..., 0] = 0
    assert_rows_close(attention(None, q, k, v, ours)[0], reference(q, k, v, theirs == 0))


def test_a_sink_for_each_query_trains(device):
    inputs = [*operands(device, 70, 70), torch.randn(2, 2, 70, 1, device=device) + 4]
    q, k, v, sinks = (x.requires_grad_() for x in inputs)
    got = attention(None, q, k, v, None, sinks=sinks)[0]
    weights = torch.cat([q.float() @ k.float().mT / 4, sinks], -1).softmax(-1)
    wanted = (weights[..., :-1] @ v.float()).transpose(1, 2)
    assert_rows_close(got, wanted)
    gradients = (torch.autograd.grad(x.float().sin().sum(), inputs) for x in (got, wanted))
    for ours, theirs in zip(*gradients, strict=True):
        assert_rows_close(ours, theirs.float())


def test_a_model_of_the_users_own_is_taken():
    class Model(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.post_init()

        def forward(self, *qkv):
            def attend():
                functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
                return functions[self.config._attn_implementation](self, *qkv, None)[0]

            return attend()

    model = Model(transformers.PreTrainedConfig(attn_implementation="attnc"))
    qkv = operands("cpu", 8, 8)
    assert_rows_close(model(*qkv), reference(*qkv, None))


@pytest.mark.parametrize("use", [lambda x: x[:, :, -3:, :], lambda x: (x + 0)[:, :, -3:]])
def test_a_model_that_uses_its_mask_compiles(use):
    def layer(q, k, v, keep):
        mask = make_mask(2, 70, 70, attention_mask=keep, dtype=torch.float16)
        return attention(None, q, k, v, use(mask))[0]

    torch.compiler.reset()
    qkv, keep = operands("cpu", 3, 70), padding("left", "cpu", 70).bool()
    got = torch.compile(layer, backend="aot_eager", fullgraph=True)(*qkv, keep)
    visible = torch.ones(3, 70).tril(67).bool() & keep[:, None, None]
    assert_rows_close(got, reference(*qkv, visible))


def test_a_layer_that_attnc_cannot_serve_says_why():
    result = check(known("florence2"))
    assert result.verdict == "refused when run" and "heads of size 1024" in result.note
