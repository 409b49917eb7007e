"""Times whole Transformers models, of a few layers with random weights, on each attention.

Times are by the wall clock, so the host's work counts. A contender that refuses a model shows
as "-", and one whose result is wrong as "WRONG".
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import attnc.transformers  # noqa: F401
from benchmarks.checks import errors
from benchmarks.clock import ROUNDS
from benchmarks.tables import BEST_PEER, matching, summarize, tabulate

SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "vocab_size"
MODELS: dict[str, tuple[tuple[int, ...], dict[str, int]]] = {
    "llama": ((4096, 14336, 32, 128, 128256), {}),  # Llama 3 8B
    "gemma2": ((3584, 14336, 16, 256, 256000), {"sliding_window": 4096}),  # 9B
    "gpt_oss": ((2880, 2880, 64, 64, 201088), {"sliding_window": 128, "num_local_experts": 32}),
}
TINY = 64, 64, 8, 16, 128
CONTENDERS = ["attnc", "sdpa", "eager", "flex_attention"]
CHECKED_ROWS, PADDED_BATCH = 64, 8
# Eager attention rounds its scores to 16 bits, so a peer is wrong only if it is far off.
OWN_TOLERANCE, PEER_TOLERANCE = 0.01, 0.1


class Work(NamedTuple):
    call: Callable[[], object]
    tokens: int
    error: Callable[[], float] | None = None  # of what the layers' own check doesn't reach


@functools.lru_cache(maxsize=1)
def build(kind: str, layers: int, tiny: bool, device: str) -> Any:
    sizes, rest = MODELS[kind]
    settings = dict(zip(SIZES, TINY if tiny else sizes, strict=True))
    settings |= {name: 8 if tiny else number for name, number in rest.items()}
    settings |= {"num_hidden_layers": layers, "num_key_value_heads": 8}
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **settings, **special)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):  # as high as a row's LSE, or leaving them out wouldn't show
            weight.data.uniform_(3, 8)
    return model.eval()


def prompt(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size, (batch, length), device=model.device)


def _checked_rows(length: int, device: torch.device) -> Tensor:
    return torch.linspace(0, length - 1, CHECKED_ROWS, device=device).long()


def _exact(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
    """Causal attention in float64, for the checked rows alone."""
    rows, group = _checked_rows(q.shape[2], q.device), q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = q[:, :, rows].double() @ k.mT * given["scaling"]
    if cap := given.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    behind = rows[:, None] - torch.arange(k.shape[2], device=q.device)
    hidden = (behind < 0) | (behind >= (given.get("sliding_window") or k.shape[2]))
    scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if given.get("s_aux") is not None:
        lse = lse.logaddexp(given["s_aux"].double()[:, None, None])
    out = torch.zeros_like(q)
    out[:, :, rows] = ((scores - lse).exp() @ v).to(q.dtype)
    return out.transpose(1, 2), None


@torch.no_grad()
def attention_outputs(model: Any, length: int) -> Tensor:
    """Each layer gets the same random input, large enough for a soft cap to bend its scores."""
    config, outputs = model.config, []
    noise = torch.Generator(model.device).manual_seed(0)
    hidden = torch.randn(1, length, config.hidden_size, generator=noise, device=model.device)
    spread = (getattr(config, "attn_logit_softcapping", None) or 5) / 5  # of the scores
    spread /= model.model.layers[0].self_attn.scaling * config.head_dim**0.5
    hidden *= (spread / config.hidden_size) ** 0.5 / config.initializer_range
    rows = _checked_rows(length, model.device)

    def feed(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"hidden_states": hidden.bfloat16()}

    def keep(_: Any, args: Any) -> None:
        outputs.append(args[0][0, rows])

    with ExitStack() as hooks:
        for attention in (layer.self_attn for layer in model.model.layers):
            hooks.enter_context(attention.register_forward_pre_hook(feed, with_kwargs=True))
            hooks.enter_context(attention.o_proj.register_forward_pre_hook(keep))
        model(prompt(model, 1, length), logits_to_keep=1)
    return torch.stack(outputs).double()


def prefill(model: Any, options: argparse.Namespace) -> Work:
    ids = prompt(model, 1, options.tokens)
    return Work(torch.no_grad()(lambda: model(ids, logits_to_keep=1)), options.tokens)


def train(model: Any, options: argparse.Namespace) -> Work:
    ids, optimizer = prompt(model, 1, options.tokens), torch.optim.SGD(model.parameters(), lr=0)

    def step() -> Tensor:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        gradient: Tensor = model.model.layers[0].self_attn.k_proj.weight.grad
        return gradient

    def error() -> float:
        got = step()
        model.set_attn_implementation("sdpa")
        return errors(got, step().double())[0]

    return Work(step, options.tokens, error)


def generate(model: Any, options: argparse.Namespace, batch: int = 1, fresh: bool = False) -> Work:
    """`fresh`: no step has a length that an earlier one had, so no plan can be reused."""
    count, shortest = options.new_tokens, options.tokens // 4
    lengths = itertools.count(shortest + count, count) if fresh else itertools.repeat(shortest)

    def extend(**more: bool) -> tuple[Any, Tensor]:
        ids = prompt(model, batch, length := next(lengths))
        pads = torch.arange(batch, device=ids.device)[:, None] * length // (2 * batch)
        keep = (torch.arange(length, device=ids.device) >= pads).long()
        return model.generate(ids, attention_mask=keep, max_new_tokens=count, **more), keep

    @torch.no_grad()
    def error() -> float:
        result, keep = extend(return_dict_in_generate=True, output_logits=True)
        keep = torch.nn.functional.pad(keep, (0, count - 1), value=1)
        whole = model(result.sequences[:, :-1], attention_mask=keep, logits_to_keep=count).logits
        return errors(torch.stack(result.logits, 1), whole.double())[0]

    return Work(extend, batch * count, error)


Task = Callable[[Any, argparse.Namespace], Work]
CASES: dict[str, tuple[str, Task, list[str]]] = {
    "llama-prefill": ("llama", prefill, CONTENDERS[:2]),
    "llama-train": ("llama", train, CONTENDERS[:2]),
    "llama-generate": ("llama", generate, CONTENDERS[:2]),
    "llama-generate-fresh": ("llama", functools.partial(generate, fresh=True), CONTENDERS[:2]),
    "llama-generate-pads": (
        "llama",
        functools.partial(generate, batch=PADDED_BATCH),
        CONTENDERS[:2],
    ),
    "gemma2-prefill": ("gemma2", prefill, CONTENDERS),
    "gpt-oss-prefill": ("gpt_oss", prefill, CONTENDERS),
}


def _is_right(model: Any, name: str, work: Work, wanted: Tensor, length: int) -> bool:
    model.set_attn_implementation(name)
    pairs = zip(attention_outputs(model, length), wanted, strict=True)
    layers, rest = max(errors(*pair)[0] for pair in pairs), work.error() if work.error else 0
    print(f"  {name}: error {layers:.1e} in the layers, {rest:.1e} after them", file=sys.stderr)
    return layers < (OWN_TOLERANCE if name == "attnc" else PEER_TOLERANCE) and rest < PEER_TOLERANCE


def _seconds(model: Any, name: str, work: Work) -> float:
    wait = torch.get_device_module(model.device).synchronize
    model.set_attn_implementation(name)
    wait()
    began = time.perf_counter()
    work.call()
    wait()
    return time.perf_counter() - began


def run_case(label: str, options: argparse.Namespace) -> dict[str, float]:
    """Tokens a second."""
    kind, task, names = CASES[label]
    model = build(kind, options.layers, options.tiny, options.device)
    model.set_attn_implementation("exact")
    wanted = attention_outputs(model, options.tokens)
    rates, works = {}, {}
    for name in (name for name in names if name in options.contenders):
        work = task(model, options)
        try:
            if _is_right(model, name, work, wanted, options.tokens):
                _seconds(model, name, work)  # which may compile
                works[name] = work
            else:
                rates[name] = math.nan
        except (RuntimeError, ValueError) as error:
            if name == "attnc":
                raise
            print(f"  {name}: {str(error).splitlines()[0][:120]}", file=sys.stderr)
    times: dict[str, list[float]] = {name: [] for name in works}
    order = list(works)
    for n in range(options.rounds):
        for name in order[n % 2 :] + order[: n % 2]:  # a card slows as it draws power
            times[name].append(_seconds(model, name, works[name]))
    model.zero_grad()
    rates |= {name: works[name].tokens / statistics.median(times[name]) for name in works}
    peers = [rates[name] for name in works if name != "attnc"]
    return rates | ({BEST_PEER: max(peers)} if peers else {})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", default=["*"], help=f"patterns: {', '.join(CASES)}")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=8192, help="generation starts from a quarter")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the command")
    parser.add_argument("--device", default="cuda")


def run(options: argparse.Namespace) -> int:
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        options.error("there is no GPU; try the command with --device cpu --tiny --tokens 80")

    transformers.AttentionInterface.register("exact", _exact)
    torch.manual_seed(0)
    cases, measure = matching(CASES, options.cases), functools.partial(run_case, options=options)
    figures = tabulate(cases, measure, [*options.contenders, BEST_PEER], "tokens/s")
    for label, row in figures.items():
        if row.get("attnc", 0) > 0 and BEST_PEER in row:
            print(f"{label}: {row['attnc'] / row[BEST_PEER]:.3f}x the best peer")
    summarize(figures, "attnc", {BEST_PEER: [BEST_PEER]})
    return any(math.isnan(row.get("attnc", 0)) for row in figures.values())
