"""Each variant in examples/gallery.py."""

import runpy
from pathlib import Path

import pytest
import torch
from variant_checks import check_fused

from attnc.torch import fuse

GALLERY = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gallery.py"))


@pytest.mark.parametrize("name", [variant.__name__ for variant in GALLERY["examples"]("cpu")])
def test_variant(device, name):
    variant = GALLERY[name]
    check_fused(variant, *GALLERY["examples"](device)[variant])


@pytest.mark.parametrize("name", [layer.__name__ for layer in GALLERY["layers"]("cpu")])
def test_a_layer_that_chooses_its_keys_trains(device, name):
    layer = GALLERY[name]
    *tensors, count = GALLERY["layers"](device, 200)[layer]
    upstream, results = torch.randn_like(tensors[0]), []
    for compiled, dtype in (fuse, torch.bfloat16), (lambda plain: plain, torch.float64):
        inputs = [x.detach().to(dtype).requires_grad_() for x in tensors]
        out = layer(compiled, *inputs, count)
        results.append([out, *torch.autograd.grad(out, inputs, upstream.to(dtype))])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 0.015 * theirs.norm()


def test_nsa_gathers_the_first_block_the_last_two_and_the_best():
    q, runs = torch.ones(1, 2, 200, 64), torch.zeros(1, 1, 24, 64)
    runs[:, :, 9] = 1  # of the keys from 72 to 87
    chosen = GALLERY["nsa_choice"](q, runs, 4)
    assert sorted(chosen[0, 0, -1].tolist()) == [0, 2, 5, 6]
    q, k = q.bfloat16(), q[:, :1].bfloat16()
    assert "attn.gather" in fuse(GALLERY["nsa_blocks"]).graph(q, k, k, chosen)


@pytest.mark.parametrize("wanted", ["mistral", "moba"])
def test_script_reports_the_error(capsys, wanted):
    GALLERY["main"]([wanted])
    name, *_, error = capsys.readouterr().out.split()
    assert name == wanted and float(error) < 5e-3
