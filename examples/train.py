"""Trains a small transformer twice from the same weights and data: fused, and in eager PyTorch.

    PYTHONPATH=build/python python examples/train.py [--steps 300 --length 256 ...]

It prints both losses, and fails if they part. Most tokens repeat the one a few places back, and
the model knows places only by its attention's table, so it learns only if that gradient is right.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnc.torch import fuse

VOCABULARY, LAG, REACH, WINDOW = 32, 3, 8, 128
TOLERANCE = 0.05  # of the loss of a blind guess

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """In a causal window, each head learns a gain and a bias for each distance, around a cap."""
    s = (q @ k.mT).float() / math.sqrt(q.shape[-1])
    places = torch.arange(s.shape[-1], device=s.device)
    distance = places[:, None] - places
    bucket = distance.clamp(0, REACH)
    s = 5 * torch.tanh(s / 5) * (1 + table[0][:, bucket]) + 4 * table[1][:, bucket]
    return s.masked_fill((distance < 0) | (distance >= WINDOW), -math.inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        width, self.heads = heads * size, heads
        self.table = nn.Parameter(torch.zeros(2, heads, REACH + 1))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, attend: Attention) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(attend(q, k, v, self.table).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, layers: int, heads: int, size: int) -> None:
        super().__init__()
        width = heads * size
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(heads, size) for _ in range(layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor, attend: Attention) -> Tensor:
        """The loss of predicting each next token."""
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, attend)
        return F.cross_entropy(self.predict(x).flatten(0, 1), tokens[:, 1:].flatten())


def sequences(steps: int, batch: int, length: int) -> Tensor:
    tokens = torch.randint(VOCABULARY, (length + 1, steps, batch))
    for n in range(LAG, length + 1):
        tokens[n] = tokens[n - LAG].where(torch.rand(steps, batch) < 0.8, tokens[n])
    return tokens.permute(1, 2, 0)


def train(model: Model, attend: Attention, data: Tensor) -> Tensor:
    """Gives each step's loss."""
    tables = [block.table for block in model.blocks]
    rest = [x for name, x in model.named_parameters() if not name.endswith("table")]
    rate = 0.25 / model.embed.embedding_dim
    optimizer = torch.optim.Adam([{"params": rest}, {"params": tables, "lr": 0.03}], rate)
    losses = []
    for tokens in data:
        with torch.autocast(data.device.type, torch.bfloat16):
            loss = model(tokens, attend)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"steps": 300, "batch": 8, "length": 256, "layers": 2, "heads": 4, "size": 64}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(%(default)s)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if min(getattr(options, name) for name in sizes) < 1:
        parser.error("each size must be at least 1")

    torch.manual_seed(0)
    model = Model(options.layers, options.heads, options.size).to(options.device)
    data = sequences(options.steps, options.batch, options.length).to(options.device)
    fused, eager = (train(copy.deepcopy(model), x, data) for x in (fuse(attention), attention))

    print(" step  attnc  eager")
    parted = False
    for steps in torch.arange(options.steps).chunk(10):
        ours, theirs = fused[steps].mean(), eager[steps].mean()
        print(f"{steps[-1] + 1:5} {ours:6.3f} {theirs:6.3f}")
        parted |= not abs(ours - theirs) <= TOLERANCE * math.log(VOCABULARY)
    if parted:
        sys.exit("the losses have parted")


if __name__ == "__main__":
    main(sys.argv[1:])
