"""Measures what each cache format, and pruning the cache, do to a pretrained model's perplexity.

The model runs in float32. Its attention is attnc's, in bfloat16, which appends to the cache and
reads it. The text is a prefix and a continuation, and only the prefix's keys are ever pruned.
"""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnc.torch import flash_attn_with_kvcache, quantize_cache
from benchmarks.inputs import FORMATS, PRUNED_SHARE, Format

HEADROOM = 2  # of a scale by tensor, over the first chunk's largest magnitude
RECENT_SHARE = 1 / 16  # of the prefix: its last queries choose what to prune, and keep their keys
FIRST_KEYS = 4  # are kept too: models park attention there, so random pruning would be no contest


class LayerCache:
    def __init__(self, form: Format | None, capacity: int) -> None:
        self.format, self.capacity, self.length = form, capacity, 0
        self.stored: list[tuple[Tensor, Tensor | None]] = []  # codes and scales, of keys and values
        self.weights = torch.empty(0)  # [kv heads, keys], from the latest chunk's queries

    def _empty(self, first: Tensor) -> tuple[Tensor, Tensor | None]:
        zeros = first.new_zeros(1, self.capacity, *first.shape[2:])
        if not self.format:
            return zeros, None
        codes, scales = quantize_cache(zeros, *self.format)
        if self.format.by == "tensor":
            scales = quantize_cache(first, *self.format)[1] * HEADROOM
        return codes, scales

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, weighs: bool) -> Tensor:
        self.stored = self.stored or [self._empty(k), self._empty(v)]
        (keys, key_scales), (values, value_scales) = self.stored
        out = flash_attn_with_kvcache(
            *(q, keys, values, k, v),
            cache_seqlens=torch.tensor([self.length], dtype=torch.int32, device=q.device),
            softmax_scale=scale,
            causal=True,
            k_descale=key_scales,
            v_descale=value_scales,
            return_key_weights=weighs,
        )
        self.length += k.shape[1]
        if weighs:
            out, weights = out
            self.weights = weights[0, :, : self.length].unflatten(0, (k.shape[2], -1)).sum(1)
        return torch.as_tensor(out)

    def prune(self, ranks: Tensor, recent: int) -> None:
        """Each head drops its keys of lowest rank, and closes the gaps."""
        key = torch.arange(self.length, device=ranks.device)
        spared = (key < FIRST_KEYS) | (key >= self.length - recent)
        self.length -= round(self.length * PRUNED_SHARE)
        kept = ranks.masked_fill(spared, math.inf).topk(self.length).indices.sort().values
        for rows, _ in self.stored:
            rows[0, : self.length] = rows[0].take_along_dim(kept.T[..., None], 0)


Caches = dict[int, LayerCache]


def _attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    if any(given.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")):
        sys.exit("this model has more than plain causal attention; choose one such as SmolLM2")
    q, k, v = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
    cache = given["caches"][layer.layer_idx]
    return cache.attend(q, k, v, given["scaling"], given["weighs"]).float(), None


@torch.no_grad()
def predictions(model: Any, ids: Tensor, prefix: int) -> Iterator[tuple[str, Tensor]]:
    """For each kind of cache, the log-probabilities that follow each token of the continuation."""
    import transformers

    def feed(start: int, end: int, **options: Any) -> Tensor:
        positions = torch.arange(start, end, device=ids.device)[None]
        options |= {"use_cache": False, "logits_to_keep": max(1, end - prefix)}
        logits: Tensor = model(ids[None, start:end], position_ids=positions, **options).logits
        return logits[0].log_softmax(-1)

    def prefilled(form: Format | None) -> Caches:
        caches: Caches = defaultdict(lambda: LayerCache(form, len(ids)))
        feed(0, prefix - recent, caches=caches, weighs=False)
        feed(prefix - recent, prefix, caches=caches, weighs=form is None)
        return caches

    def continued(caches: Caches) -> Tensor:
        return feed(prefix, len(ids), caches=caches, weighs=False)

    recent = math.ceil(prefix * RECENT_SHARE)
    model.set_attn_implementation("sdpa")
    yield "float32 in PyTorch", feed(0, len(ids))
    transformers.AttentionInterface.register("perplexity", _attention)
    model.set_attn_implementation("perplexity")
    whole = prefilled(None)
    for name, form in FORMATS.items():
        yield name, continued(prefilled(form) if form else deepcopy(whole))
    torch.manual_seed(0)
    for name, rank in ("by weight", torch.clone), ("at random", torch.rand_like):
        caches = deepcopy(whole)
        for cache in caches.values():
            cache.prune(rank(cache.weights), recent)
        yield f"bf16, {PRUNED_SHARE:.0%} pruned {name}", continued(caches)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--prefix", type=int, default=1536, help="tokens that fill the cache")
    parser.add_argument("--scored", type=int, default=512, help="tokens that follow them")


def run(args: argparse.Namespace) -> None:
    if args.prefix < 16 or args.scored < 1:
        sys.exit("--prefix must be at least 16, and --scored at least 1")
    if not args.text.is_file():
        sys.exit(f"{args.text} is not a file; give a text with --text")
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text, needed = " ".join(args.text.read_text().split()), args.prefix + args.scored + 1
    ids = tokenizer(text, truncation=True, max_length=needed, return_tensors="pt").input_ids[0]
    if len(ids) < needed:
        sys.exit(f"{args.text} has {len(ids)} tokens, not {needed}; lower --prefix or --scored")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids, exact = ids.to(device), None

    print(f"{args.model} on {device}: {args.scored} tokens of {args.text}, after {args.prefix}")
    print(f"{'cache':28} {'perplexity':>10} {'KL, nats':>10} {'same best':>10}")
    for name, predicted in predictions(model.to(device), ids[:-1], args.prefix):
        exact = predicted if exact is None else exact
        loss = torch.nn.functional.nll_loss(predicted, ids[args.prefix + 1 :])
        divergence = (exact.exp() * (exact - predicted)).sum(-1).mean()
        same = (predicted.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"{name:28} {loss.exp():10.3f} {divergence:10.5f} {same:10.1%}", flush=True)
