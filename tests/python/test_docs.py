"""The manual's examples run, in order, and their assertions hold."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "compile.md",
        "narrow.md",
        "python.md",
        "serving.md",
        "sparse.md",
        "training.md",
        "transformers.md",
    ],
)
def test_the_examples_run(page, device, tmp_path, monkeypatch):
    if page == "transformers.md":
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))
    code = re.sub(r"(?m)^device = .*", f"device = {device!r}", code)
    names = {}
    exec(compile(code, page, "exec"), names)
    assert names["out"].device.type == device and names["out"].isfinite().all()
