"""One engine in a process of its own, which serves a workload whenever it is asked to."""

import itertools
import json
import os
import time
import zlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engine.starting import ENVIRONMENT, start_engine
from benchmarks.engine.workloads import Request, Setup, Workload

Choices = list[tuple[int, float]]  # each token of an answer, and its log-probability


class Ready(NamedTuple):
    versions: str
    answers: list[Choices]  # to the same prompts in every engine


class Run(NamedTuple):
    """Times are in seconds."""

    tokens: int
    time: float
    first_tokens: list[float]
    steps: list[float]


def _randomize(model: Any) -> None:
    """vLLM's dummy weights are so small that every softmax would be flat, which is faster."""
    import torch

    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(1)
        else:
            seed = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            weight.data.normal_(std=weight.shape[1] ** -0.5, generator=seed)


def _greedy(tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )


def _answers(llm: Any, setup: Setup) -> list[Choices]:
    """To the shortest prompt of each workload, and one of a few tokens."""
    lengths = [4, *(workload.prompts[0] + 1 for workload in setup.workloads.values())]
    drawn = [Workload(1, 1, (n, n), (4, 4)).draw(n, setup.sizes["vocab_size"])[0] for n in lengths]
    prompts = [{"prompt_token_ids": request.prompt} for request in drawn]
    results = llm.generate(prompts, _greedy(drawn[0].new_tokens, logprobs=0), use_tqdm=False)
    return [
        [(token, x[token].logprob) for token, x in zip(out.token_ids, out.logprobs, strict=True)]
        for out in (result.outputs[0] for result in results)
    ]


def _serve(engine: Any, requests: list[Request], clients: int) -> Run:
    waiting, active, tokens = enumerate(requests), 0, 0
    sent: dict[str, float] = {}
    first_tokens: list[float] = []
    steps: list[float] = []
    began = time.perf_counter()
    while True:
        for n, request in itertools.islice(waiting, clients - active):
            sent[str(n)], active = time.perf_counter(), active + 1
            prompt = {"type": "token", "prompt_token_ids": request.prompt}
            engine.add_request(str(n), prompt, _greedy(request.new_tokens))
        if not active:
            return Run(tokens, time.perf_counter() - began, first_tokens, steps)
        before = time.perf_counter()
        results = engine.step()
        now = time.perf_counter()
        steps.append(now - before)
        for result in results:
            if result.request_id in sent:
                first_tokens.append(now - sent.pop(result.request_id))
            if result.finished:
                active -= 1
                tokens += len(result.prompt_token_ids) + len(result.outputs[0].token_ids)


def work(parent: Connection, folder: Path, backend: str, setup: Setup, layers: int) -> None:
    """Sends a `Ready`, and then a `Run` for each workload and seed that it receives."""
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(folder / "cache"))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    import torch
    import vllm

    from attnc.vllm import register

    register()  # a build folder has no entry point
    (folder / "config.json").write_text(json.dumps(setup.model(layers)))
    llm = start_engine(
        folder,
        attention_backend=backend,
        load_format="dummy",
        block_size=16,
        enable_chunked_prefill=True,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.2,  # the share that must be free
        **setup.engine,
    )
    llm.apply_model(_randomize)
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    versions = f"{card}, PyTorch {torch.__version__}, vLLM {vllm.__version__}"
    parent.send(Ready(versions, _answers(llm, setup)))
    while True:
        workload, seed = parent.recv()
        requests = workload.draw(seed, setup.sizes["vocab_size"])
        parent.send(_serve(llm.llm_engine, requests, workload.clients))
