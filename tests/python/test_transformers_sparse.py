"""Models whose queries choose their keys, and the `indices` that they pass."""

import copy
import pickle

import pytest
import torch
from test_transformers import assert_rows_close, compare, padding, tokens
from test_transformers_families import GENERATES, assert_matches, known, small
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils
from variant_checks import Work

import attnc
from attnc.transformers import Mask, _attention, attention, make_mask
from attnc.transformers._selection import Selection
from families.building import build, model_class


@pytest.fixture
def gathers(monkeypatch):
    """At any length, and with no dense mask of anyone's."""
    monkeypatch.setattr(_attention, "gathering_pays", lambda *_: True)
    for kind, name in (Mask, "dense"), (Selection, "dense"), (Selection, "booleans"):
        monkeypatch.setattr(kind, name, lambda _: pytest.fail("it built a dense mask"))


def pair(model_type, device):
    """The reference makes the choices for both, so that rounding can't change one."""
    config, kind = small(known(model_type)), model_class(model_type)
    for name in "n_routed_experts", "num_local_experts":  # likewise, all experts are in use
        config.num_experts_per_tok = getattr(config, name, None) or getattr(
            config, "num_experts_per_tok", None
        )
    config.initializer_range = 0.1
    ours = build(kind, lambda: config, "attnc", torch.float16).to(device)
    eager = copy.deepcopy(ours).float()
    eager.set_attn_implementation("eager")
    return ours, eager


def choose_alike(ours, eager):
    for (name, first), second in zip(ours.named_modules(), eager.modules(), strict=True):
        if name.endswith("indexer"):
            made = []
            first.register_forward_hook(lambda *x, made=made: made.append(x[-1]))
            second.register_forward_hook(lambda *_, made=made: made.pop())


@pytest.mark.parametrize("model_type", ["qwen4", "minimax_m3_vl_text", "kolibri1_1"])
def test_a_family_matches_eager(model_type):
    assert_matches(model_type, GENERATES)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "hy_v4", "qwen4", "minimax_m3_vl_text"])
def test_a_family_trains_on_gathered_keys(device, gathers, model_type):
    models, keep = pair(model_type, device), padding("both", device, 40)
    choose_alike(*models)
    compare(models, keep.bool(), input_ids=tokens(device, length=40), attention_mask=keep)


def test_a_mask_serves_short_prompts_and_a_gather_their_steps(device, monkeypatch):
    taken, pays = [], _attention.gathering_pays
    monkeypatch.setattr(
        _attention, "gathering_pays", lambda *x: taken.append(pays(*x)) or taken[-1]
    )
    ours, eager = pair("deepseek_v32", device)
    choose_alike(ours, eager)
    compare((ours, eager), input_ids=tokens(device, length=40))
    assert taken and not any(taken)
    ours.generate(tokens(device, length=40), min_new_tokens=2, max_new_tokens=2)
    assert taken[-1]


def test_a_sparse_model_compiles_to_one_graph(gathers):
    torch.compiler.reset()
    ours, _ = pair("qwen4", "cpu")
    inputs = {"input_ids": tokens("cpu", length=24), "use_cache": False}
    wanted = ours(**inputs).logits
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_rows_close(ours(**inputs).logits, wanted.float())


def test_a_model_with_a_block_indexer_can_be_copied_and_switched_back():
    ours, eager = pair("minimax_m3_vl_text", "cpu")
    configs = (
        pickle.loads(pickle.dumps(x.model.layers[1].self_attn.indexer)) for x in (ours, eager)
    )
    assert [x.config._attn_implementation for x in configs] == ["sdpa", "eager"]


def test_a_selection_acts_as_eager_attentions_mask():
    config, q = small(known("qwen4")), torch.zeros(2, 4, 5, 16)
    lists, masks = torch.randint(-1, 9, (2, 2, 5, 3)), []
    for config._attn_implementation in "attnc", "eager":
        mask = masking_utils.build_attention_mask_from_topk(config, lists, q, 9)
        masks.append(mask.repeat_interleave(2, dim=1))
    assert isinstance(masks[0], Selection)
    assert (masks[0] + 1).equal(masks[1] + 1)


def operands(device, queries, keys=70):
    shapes = (2, 4, queries, 32), (2, 2, keys, 32), (2, 2, keys, 16)
    return [torch.randn(x, device=device).half().requires_grad_() for x in shapes]


def listed(indices, keys=70):
    lists = indices[:, None] if indices.ndim == 3 else indices
    visible = (lists[..., None] == torch.arange(keys, device=indices.device)).any(-2)
    return visible.repeat_interleave(4 // lists.shape[1], 1)


def reference(q, k, v, visible, bias=0, softcap=None, sinks=()):
    k, v = (x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = q.float() @ k.mT * 32**-0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    columns = scores.masked_fill(~visible, -1e30), *(x.expand(*q.shape[:3], 1) for x in sinks)
    weights = torch.cat(columns, -1).softmax(-1)[..., : k.shape[2]] * visible
    return (weights @ v).transpose(1, 2)


def assert_trains_alike(got, wanted, inputs):
    assert got.is_contiguous()
    assert_rows_close(got, wanted)
    gradients = (torch.autograd.grad(x.float().sin().sum(), inputs) for x in (got, wanted))
    for ours, theirs in zip(*gradients, strict=True):
        assert_rows_close(ours, theirs.float())


def odd_keys(b, h, i, j):
    return torch.stack([j % 2 == 1, i == j]).any()


@pytest.mark.parametrize(
    ("queries", "groups", "function", "options"),
    [
        (70, (), masking_utils.causal_mask_function, {}),
        (2, (2,), masking_utils.sliding_window_causal_mask_function(30), {}),
        (3, (4,), masking_utils.causal_mask_function, {"q_offset": 40}),
        (3, (), masking_utils.causal_mask_function, {"q_offset": torch.tensor(40)}),
        (9, (), odd_keys, {"use_vmap": True}),
    ],
    ids=["prompt", "window", "room", "static", "custom"],
)
def test_indices_apply_together_with_the_mask(device, queries, groups, function, options):
    """They repeat keys, and are padded on both sides of them."""
    inputs = operands(device, queries)
    indices = torch.randint(-3, 73, (2, *groups, queries, 40), device=device)
    options = {"q_offset": 70 - queries, "mask_function": function, "device": device} | options
    options["attention_mask"] = padding("left", device, 70).bool()
    if isinstance(options["q_offset"], torch.Tensor):
        options["q_offset"] = options["q_offset"].to(device)
    visible = listed(indices) & (masking_utils.eager_mask(2, queries, 70, **options) == 0)
    got = attention(None, *inputs, make_mask(2, queries, 70, **options), indices=indices)[0]
    assert_trains_alike(got, reference(*inputs, visible), inputs)


def test_indices_apply_together_with_scores_and_sinks(device):
    inputs, indices = operands(device, 5), torch.randint(-1, 70, (2, 5, 20), device=device)
    shapes = (1, 4, 5, 70), (4,), (2, 4, 5, 1)
    bias, of_heads, own = (torch.randn(x, device=device, requires_grad=True) for x in shapes)
    mask = torch.rand(2, 4, 5, 70, device=device) < 0.7
    options = {"softcap": 2.0, "position_bias": bias, "s_aux": of_heads, "sinks": own}
    got = attention(None, *inputs, mask, indices=indices, deterministic=True, **options)[0]
    wanted = reference(*inputs, listed(indices) & mask, bias, 2.0, [of_heads[:, None, None], own])
    assert_trains_alike(got, wanted, [*inputs, bias, of_heads, own])


def test_dropout_keeps_a_weight_or_drops_it(device):
    q, k, _ = operands(device, 9, 16)
    v = torch.eye(16, device=device).half().expand(2, 2, 16, 16)  # so the result is the weights
    indices = torch.randint(-1, 16, (2, 9, 8), device=device)
    got = attention(None, q, k, v, dropout=0.25, indices=indices)[0]
    whole = reference(q, k, v, listed(indices, 16))
    assert_rows_close(got, whole * (got != 0) / 0.75)
    assert 0.65 < (got != 0).sum() / (whole != 0).sum() < 0.85


def test_no_tensor_has_an_element_for_each_query_and_key(device):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype != torch.uint8:  # no workspace
                self.size = max(self.size, result.numel())
            return result

    inputs = [x.detach() for x in operands(device, 200, 1000)]
    indices = torch.randint(-1, 1000, (2, 200, 8), device=device)
    with Largest() as largest:
        attention(None, *inputs, make_mask(2, 200, 1000, 800, device=device), indices=indices)
    assert 0 < largest.size < 200 * 1000


def test_a_longer_cache_takes_the_same_trace(monkeypatch):
    indices = torch.randint(-1, 70, (2, 1, 20))
    attention(None, *operands("cpu", 1, 70), indices=indices)
    work = Work(monkeypatch)
    attention(None, *operands("cpu", 1, 71), indices=indices)
    assert (work.traces, work.compiles) == (0, 0)


def test_lists_of_no_keys_give_zeros(device):
    indices = torch.zeros(2, 5, 0, dtype=torch.int32, device=device)
    assert not attention(None, *operands(device, 5), indices=indices)[0].any()


@pytest.mark.parametrize("shape", [(2, 6, 4), (3, 5, 4), (2, 3, 5, 4), (5, 4)])
def test_indices_of_another_shape_are_refused(shape):
    with pytest.raises(attnc.InvalidArgumentError, match=r"indices is .*\[2, 5, count\]"):
        attention(None, *operands("cpu", 5), indices=torch.zeros(shape, dtype=torch.int32))
