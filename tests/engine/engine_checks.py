"""Small models of random weights, and how far an engine is from their eager attention."""

import copy

import torch
import transformers as hf

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
LATENT = SIZES | {
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 2,
    "initializer_range": 0.07,
}
CONFIGS = {
    "plain": lambda: hf.LlamaConfig(**GROUPED),
    "soft cap": lambda: hf.Gemma2Config(
        **GROUPED, sliding_window=24, attn_logit_softcapping=1.0, query_pre_attn_scalar=32
    ),
    "sinks": lambda: hf.GptOssConfig(
        **GROUPED, sliding_window=24, num_local_experts=2, num_experts_per_tok=2
    ),
    "alibi": lambda: hf.BloomConfig(
        hidden_size=128, n_layer=2, n_head=4, vocab_size=256, initializer_range=0.1
    ),
    "latent": lambda: hf.DeepseekV3Config(**LATENT),
}
LONG = [n * 7 % 251 for n in range(270)]
# Two are longer than a step, so they come in chunks beside decoding, and they share a prefix.
PROMPTS = [[5, 6, 7], LONG, LONG[:70] + [9, 4] * 40]
NEW_TOKENS = 5
TOLERANCE = 0.1  # on a log-probability, in a model of bfloat16


def build(config, kind=hf.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager")
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("sinks"):  # as high as a row's LSE, or leaving them out wouldn't show
            weight.uniform_(2, 6)
        if "experts.down_proj" in name:  # vLLM's experts can't run on the CPU without its ops
            weight.zero_()
    return model.bfloat16().eval()


def generate(engine, prompts, tokens=NEW_TOKENS):
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    return engine.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)


def worst_gap(results, model):
    """Between the log-probabilities of the tokens that were generated."""
    model, gaps = copy.deepcopy(model).float(), []
    for result in results:
        prompt, answer = result.prompt_token_ids, result.outputs[0]
        logits = model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, len(prompt) - 1 : -1]
        rows = zip(answer.token_ids, logits.log_softmax(-1), answer.logprobs, strict=True)
        gaps += [want[token] - got[token].logprob for token, want, got in rows]
    worst = torch.stack(gaps).abs().max().item()
    print(f"log-probabilities differ by {worst:.3f}")
    return worst


def runner_of(engine):
    return engine.collective_rpc(lambda worker: worker.model_runner)[0]


def layers_of(engine):
    context = runner_of(engine).compilation_config.static_forward_context
    return [layer for layer in context.values() if hasattr(layer, "impl")]
