"""Attention without PyTorch: `arrays.py numpy` runs on the CPU, and `arrays.py cupy` on a GPU."""

import argparse
import importlib

import numpy as np

import attnc

HEADS, KV_HEADS, TOKENS, SIZE, WINDOW = 8, 2, 200, 64, 63


def unfused(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    keys, values = (np.repeat(x.astype(np.float64), HEADS // KV_HEADS, axis=1) for x in (k, v))
    scores = q @ keys.swapaxes(2, 3) / SIZE**0.5
    behind = np.arange(TOKENS)[:, None] - np.arange(TOKENS)
    weights = np.where((behind >= 0) & (behind <= WINDOW), np.exp(scores), 0)
    return np.asarray(weights @ values / weights.sum(axis=3, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["numpy", "cupy"], nargs="?", default="numpy")
    library = parser.parse_args().library
    xp = importlib.import_module(library)
    device = "cuda" if library == "cupy" else "cpu"

    attend = attnc.compile_attention(
        head_size=SIZE,
        dtype=xp.float16,
        group_size=HEADS // KV_HEADS,
        causal=True,
        window=(WINDOW, None),
        device=device,
    )
    random = np.random.default_rng(0)
    inputs = [
        random.standard_normal((1, heads, TOKENS, SIZE)).astype(np.float16)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    ]
    q, k, v = map(xp.asarray, inputs)
    out = attend(q, k, v)  # an array of the same library, on the same device

    error = np.abs((out.get() if library == "cupy" else out) - unfused(*inputs)).max()
    print(f"{library} on {device}: {out.shape} {out.dtype}, largest error {error:.1e}")
    if not error < 5e-3:
        raise SystemExit("error: the result differs from the unfused math")


if __name__ == "__main__":
    main()
