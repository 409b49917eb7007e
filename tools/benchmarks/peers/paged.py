"""The peers on a paged cache, under a causal mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.clock import Call, round_robin
from benchmarks.contest import Contender
from benchmarks.inputs import offsets
from benchmarks.peers import load

Attend = Callable[[Tensor, Tensor], Tensor]  # of the keys and the values


@dataclass(frozen=True)
class Step:
    q: Tensor  # [batch, tokens, heads, size]
    caches: list[tuple[Tensor, Tensor]]  # copies of the keys and the values, taken in rotation
    table: Tensor
    lengths: Tensor
    descales: tuple[Tensor, Tensor] | None = None  # of e4m3 keys and values, each a number

    def contenders(self, is_right: Callable[[Any], bool]) -> list[Contender]:
        keys, values = self.caches[0]
        ways: list[tuple[str, Callable[[Tensor], Attend]]]
        ways = [("fa3", partial(self._fa3, planned)) for planned in (False, True)]
        if values.shape[-1] < keys.shape[-1]:
            ways.append(("flashmla", self._flashmla))
        elif not self.descales:
            ways.append(("fa4", self._fa4))
        return [Contender(name, partial(self._call, way), is_right) for name, way in ways]

    def _call(self, way: Callable[[Tensor], Attend]) -> Call:
        attend = way(self.table.clamp(min=0))  # a peer may look up pages past a request's length
        return round_robin(partial(attend, *cache) for cache in self.caches)

    def _longest(self) -> dict[str, int]:
        return {"max_seqlen_q": self.q.shape[1], "max_seqlen_k": int(self.lengths.max())}

    def _fa3(self, planned: bool, table: Tensor) -> Attend:
        """`planned`: its tiles are scheduled outside the timing, as vLLM does once for all layers.

        Over an FP8 cache it needs FP8 queries, which are rounded outside the timing too.
        """
        module, (batch, tokens, heads, size) = load("fa3"), self.q.shape
        keys, values = self.caches[0]
        _, page_size, kv_heads, value_size = values.shape
        q = self.q.flatten(0, 1).to(keys.dtype)
        requests = {"cu_seqlens_q": offsets(batch, tokens, q.device), **self._longest()}
        options: dict[str, Any] = {"seqused_k": self.lengths, "block_table": table, **requests}
        options |= {"softmax_scale": size**-0.5, "causal": True, "fa_version": 3}
        latent = value_size if value_size < size else 0
        if latent:  # MLA: the columns that meet the values are passed apart
            q, options["q_v"] = q[..., latent:], q[..., :latent]
        if self.descales:
            ones = torch.ones(batch, kv_heads, device=q.device)
            scales = ones, ones * self.descales[0], ones * self.descales[1]
            options |= {f"{name}_descale": x for name, x in zip("qkv", scales, strict=True)}
        if planned:
            options["scheduler_metadata"] = module.get_scheduler_metadata(
                batch,
                num_heads_q=heads,
                num_heads_kv=kv_heads,
                headdim=q.shape[-1],
                headdim_v=value_size,
                cache_seqlens=self.lengths,
                qkv_dtype=keys.dtype,
                page_size=page_size,
                causal=True,
                **requests,
            )

        def attend(k: Tensor, v: Tensor) -> Tensor:
            out: Tensor = module.flash_attn_varlen_func(q, k[..., latent:], v, **options)
            return out.view(batch, tokens, heads, value_size)

        return attend

    def _fa4(self, table: Tensor) -> Attend:
        attend = partial(load("fa4").flash_attn_varlen_func, self.q, causal=True)
        options = {"seqused_k": self.lengths, "page_table": table, **self._longest()}
        return lambda k, v: attend(k, v, **options)[0]

    def _flashmla(self, table: Tensor) -> Attend:
        """It schedules its tiles in the first call."""
        module = load("flashmla")
        plan, _ = module.get_mla_metadata()
        attend = partial(module.flash_mla_with_kvcache, self.q, causal=self.q.shape[1] > 1)
        return lambda k, v: attend(k, table, self.lengths, v.shape[-1], plan)[0]
