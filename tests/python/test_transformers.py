"""Tiny random models on attnc, against the same weights on eager attention in float32."""

import copy

import pytest
import torch
import transformers

import attnc.transformers  # noqa: F401

WINDOW, LENGTH, VOCABULARY = 12, 72, 64
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that scores differ enough for a wrong mask to show
}
DECODER = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 16}
DECODER |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
HYBRID = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {},
    "qwen2": HYBRID | {"use_sliding_window": True},
    "qwen3": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": HYBRID | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gemma3_text": HYBRID | {"query_pre_attn_scalar": 25},
    # With every expert in use, rounding can't change which ones a token gets.
    "gpt_oss": HYBRID | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
TOLERANCE = 2e-2  # of any one row, in float16


def pair(kind, device, auto=transformers.AutoModelForCausalLM, **settings):
    """A model on attnc, and its reference."""
    if kind in DECODERS:
        settings = DECODER | DECODERS[kind] | settings
    config = transformers.AutoConfig.for_model(kind, **settings)
    ours = auto.from_config(config, attn_implementation="attnc", experts_implementation="eager")
    eager = copy.deepcopy(ours.half().to(device).eval()).float()
    for part in eager.modules():  # T5's stacks have configs of their own
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "attnc" != eager.config._attn_implementation
    return ours, eager


def tokens(device, batch=2, length=LENGTH):
    return torch.randint(1, VOCABULARY, (batch, length), device=device)


def padding(side, device, length=LENGTH):
    keep = torch.ones(2, length, dtype=torch.long, device=device)
    if side in ("left", "both"):
        keep[0, : length // 4] = 0
    if side in ("right", "both"):
        keep[1, -(length // 3) :] = 0
    return keep


def assert_rows_close(got, wanted):
    gaps, norms = (got.float() - wanted).norm(dim=-1), wanted.norm(dim=-1)
    assert (gaps / norms.maximum(norms.mean())).max() < TOLERANCE


def assert_gradients_close(ours, eager):
    pairs = zip(ours.named_parameters(), eager.parameters(), strict=True)
    pairs = [(name, x.grad, y.grad) for (name, x), y in pairs if y.grad is not None]
    floor = 0.01 * torch.stack([wanted.norm() for _, _, wanted in pairs]).median()
    for name, got, wanted in pairs:  # a bias of the keys has a gradient of zero
        assert (got - wanted).norm() < TOLERANCE * wanted.norm() + floor, name


def compare(models, rows=..., gradients=True, reference=None, **inputs):
    """`rows` are those that aren't padding. `reference` has inputs for eager attention alone."""
    with torch.set_grad_enabled(gradients):
        got = models[0](**inputs)[0][rows]
        wanted = models[1](**inputs | (reference or {}))[0][rows]
    assert_rows_close(got, wanted)
    if gradients:
        upstream = torch.randn_like(got) / 8
        got.backward(upstream)
        wanted.backward(upstream.float())
        assert_gradients_close(*models)


@pytest.mark.parametrize("gradients", [False, True], ids=["logits", "gradients"])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("kind", DECODERS)
def test_decoders(device, kind, padded, gradients):
    keep = padding("both", device) if padded else None
    rows = keep.bool() if padded else ...
    compare(pair(kind, device), rows, gradients, input_ids=tokens(device), attention_mask=keep)


def test_a_decoder_made_bidirectional(device):
    keep = padding("right", device)
    inputs = {"input_ids": tokens(device), "attention_mask": keep, "is_causal": False}
    compare(pair("mistral", device), keep.bool(), **inputs)


@pytest.mark.parametrize("side", ["none", "both"])
def test_bert(device, side):
    models = pair("bert", device, transformers.AutoModel, **SIZES, vocab_size=VOCABULARY)
    compare(models, input_ids=tokens(device), attention_mask=padding(side, device))


def test_vit(device):
    models = pair("vit", device, transformers.AutoModel, **SIZES, image_size=36, patch_size=4)
    compare(models, pixel_values=torch.randn(2, 3, 36, 36, device=device).half())


@pytest.mark.parametrize("gradients", [False, True], ids=["logits", "gradients"])
def test_position_biases_and_cross_attention(device, gradients):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    models = pair("t5", device, transformers.AutoModel, **sizes, vocab_size=VOCABULARY)
    inputs = {"input_ids": tokens(device), "decoder_input_ids": tokens(device, length=9)}
    compare(models, gradients=gradients, attention_mask=padding("left", device), **inputs)


@pytest.mark.parametrize("told_by", ["positions", "offsets", "both"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_packed_sequences(device, kind, told_by):
    positions = torch.cat([torch.arange(n) for n in (30, 1, 41, 50, 22)]).view(2, -1).to(device)
    inputs = {"input_ids": tokens(device), "position_ids": positions}
    # With a cache, Transformers doesn't look for restarts in the positions.
    inputs["use_cache"] = told_by == "offsets"
    if told_by != "positions":
        offsets = torch.tensor([0, 30, 31, 72, 122, 144], dtype=torch.int32, device=device)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        inputs |= {"max_length_q": 50, "max_length_k": 50}
    compare(pair(kind, device), reference={"use_cache": False}, **inputs)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
def test_a_dense_mask_of_the_users(device, dtype):
    visible = (torch.rand(2, 1, LENGTH, LENGTH) < 0.3) | torch.eye(LENGTH, dtype=torch.bool)
    bias = torch.randn(visible.shape).half().float() * (dtype != torch.bool)
    mask = visible
    if dtype != torch.bool:
        mask = bias.to(dtype).masked_fill(~visible, torch.finfo(dtype).min)
    reference = {"attention_mask": bias.masked_fill(~visible, -torch.inf).to(device)}
    inputs = {"input_ids": tokens(device), "attention_mask": mask.to(device)}
    compare(pair("gemma2", device), reference=reference, **inputs)


def test_a_float32_model_under_autocast(device):
    ours, eager = pair("mistral", device)
    ids = tokens(device)
    with torch.autocast(device, torch.float16):
        got = ours.float()(ids).logits
    assert_rows_close(got, eager(ids).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    models = pair("gemma2", device)
    models[0].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    keep = padding("both", device)
    compare(models, keep.bool(), input_ids=tokens(device), attention_mask=keep, use_cache=False)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_dropout(device, kind):
    ours, eager = pair(kind, device, attention_dropout=0.3, num_hidden_layers=1)
    ids = tokens(device)

    def noise(model, seed):
        clean = model.eval()(ids).logits.detach()
        torch.manual_seed(seed)
        return (model.train()(ids).logits - clean).float()

    first = noise(ours, 1)
    assert first.equal(noise(ours, 1)) and not first.equal(noise(ours, 2))
    assert 0.8 < first.norm() / noise(eager, 1).norm() < 1.25
    first.square().mean().backward()
    gradient = ours.model.layers[0].self_attn.k_proj.weight.grad
    assert gradient.isfinite().all() and gradient.any()


def generated(model, ids, keep, count=8, **options):
    options = {"disable_compile": True, "do_sample": False} | options
    return model.generate(
        ids,
        attention_mask=keep,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_generates(models, ids, keep, **options):
    """Each step's logits are the reference's for the tokens so far, so a tie can't fail it."""
    result = generated(models[0], ids, keep, **options)
    length, count = ids.shape[1], len(result.logits)
    steps = iter(range(length, length + count))

    def follow(_, scores):
        chosen = result.sequences[:, next(steps), None]
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)

    wanted = generated(models[1], ids, keep, count, logits_processor=[follow])
    assert wanted.sequences.equal(result.sequences)
    first = 0 if keep[:, -1].all() else 1  # a query of padding may have no key in its window
    assert_rows_close(torch.stack(result.logits[first:]), torch.stack(wanted.logits[first:]))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_generation_past_the_window(device, kind, side, cache):
    ids, keep = tokens(device, length=WINDOW - 4), padding(side, device, WINDOW - 4)
    assert_generates(pair(kind, device), ids, keep, cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("chunk", [None, 7, 66])
def test_generation_from_a_long_prompt(device, chunk, cache):
    ids, keep = tokens(device, length=140), padding("left", device, 140)
    options = {"cache_implementation": cache, "prefill_chunk_size": chunk, "count": 3}
    assert_generates(pair("qwen2", device), ids, keep, **options)


def test_compiled_generation(device):
    """On a GPU, `generate` compiles the steps over a static cache unless it is told not to."""
    graphs, counts = [], []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def note(_, scores):
        counts.append(len(graphs))
        return scores

    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    torch.compiler.reset()
    models = pair("llama", device, num_hidden_layers=1)
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    ids, keep = tokens(device, length=8), padding("left", device, 8)
    assert_generates(models, ids, keep, logits_processor=[note], **options)
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_a_model_compiles_to_one_graph(padded):
    torch.compiler.reset()
    models = pair("llama", "cpu", num_hidden_layers=1)
    models[0].compile(backend="aot_eager", fullgraph=True, dynamic=padded)
    keep = padding("both", "cpu", 24) if padded else None
    inputs = {"input_ids": tokens("cpu", length=24), "attention_mask": keep, "use_cache": False}
    compare(models, keep.bool() if padded else ..., **inputs)


def test_a_static_cache_outside_no_grad(device):
    ours, eager = pair("llama", device)
    ids, cache = tokens(device), transformers.StaticCache(ours.config, 100)
    parts = [ours(part, past_key_values=cache).logits for part in ids.split([66, 5, 1], 1)]
    assert_rows_close(torch.cat(parts, 1), eager(ids).logits)


def test_a_lora_fine_tune_follows_eager(device):
    peft = pytest.importorskip("peft")
    ids, keep = tokens(device, length=24), padding("right", device, 24)
    labels = ids.masked_fill(keep == 0, -100)

    def losses(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"])
        model = peft.get_peft_model(model, config).train()
        optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02)
        for _ in range(8):
            loss = model(input_ids=ids, attention_mask=keep, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    got, wanted = (list(losses(model)) for model in pair("llama", device))
    assert got[-1] < got[0] - 0.3
    assert got == pytest.approx(wanted, abs=0.03)


def test_a_pretrained_model_gives_the_same_text(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"can't get {name}: {str(error).splitlines()[0]}")
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)

    def texts(implementation):
        model.to(device).set_attn_implementation(implementation)
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    wanted = texts("eager")
    model.half()
    assert texts("attnc") == wanted and "Paris" in wanted[0]
