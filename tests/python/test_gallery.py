"""Each variant in examples/gallery.py."""

import runpy
from pathlib import Path

import pytest
from variant_checks import check_fused

GALLERY = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gallery.py"))


@pytest.mark.parametrize("name", [variant.__name__ for variant in GALLERY["examples"]("cpu")])
def test_variant(device, name):
    variant = GALLERY[name]
    check_fused(variant, *GALLERY["examples"](device)[variant])


def test_script_reports_the_error(capsys):
    GALLERY["main"](["mistral"])
    name, *_, error = capsys.readouterr().out.split()
    assert name == "mistral" and float(error) < 5e-3
