"""`--dump-dir`: every stage prints, parses back and continues."""

import subprocess
from pathlib import Path

import pytest

SHAPE = ["--heads", 4, "--kv-heads", 2, "--head-dim", 64, "--causal", "--lse"]


def dump(cli, gpu="h100"):
    cuda = cli("emit", "--gpu", gpu, *SHAPE, "--dump-dir", "a/dumps").stdout
    return cuda, sorted(Path("a/dumps").glob("*.mlir"))


def test_files_are_numbered_even_on_a_cache_hit(cli):
    cuda = cli("emit", "--gpu", "h100", *SHAPE).stdout
    assert dump(cli)[0] == cuda
    files = sorted(Path("a/dumps").iterdir())
    assert [int(file.name[:2]) for file in files] == list(range(len(files)))
    assert len(files) >= 6
    assert files[0].name == "00-input.mlir"
    assert files[0].read_text() == cli("graph", *SHAPE).stdout
    assert {file.suffix for file in files[:-2]} == {".mlir"}
    assert files[-2].read_text() == cuda
    assert ".target sm_90a" in files[-1].read_text()


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_each_dump_goes_back_in(cli, build_dir, gpu):
    cuda, files = dump(cli, gpu)
    for file in files:
        assert cli("emit", file, "--gpu", gpu).stdout == cuda, file
        report = cli("run", file, "--gpu", gpu, "--device", "cpu", "--seq", 200, "--check").stdout
        assert "check passed" in report
        subprocess.run([build_dir / "bin/attnc-opt", file], check=True, stdout=subprocess.DEVNULL)


def test_an_edit_at_any_stage_changes_the_kernel(cli):
    cuda, files = dump(cli)
    for file in files:
        text = file.read_text()
        # The mask, and once that has become loop bounds, log2(e).
        old, new = ("cmpi sle", "cmpi slt") if "attn.yield" in text else ("1.44269502", "2.5")
        assert old in text, file
        file.write_text(text.replace(old, new))
        assert cli("emit", file, "--gpu", "h100").stdout != cuda, file
        file.write_text(text)


def test_a_dump_is_not_overwritten_by_its_own_dumps(cli):
    last = dump(cli)[1][-1]
    cli.refuses("emit", last, "--gpu", "h100", "--dump-dir", "a/dumps", says="another --dump-dir")


def test_a_scheduled_dump_takes_no_other_schedule(cli):
    last = dump(cli)[1][-1]
    cli.refuses("emit", last, "--gpu", "h100", "--block-n", 32, says="(?i)schedule")
    cli.refuses("emit", last, "--gpu", "l4", says="(?i)l4")
    cli.refuses("run", last, "--gpu", "l4", "--device", "cpu", says="(?i)l4")
    cli.refuses("run", last, "--stage", 2, says="stage 4 already")


def test_checking_a_dump_needs_its_graph(cli):
    files = dump(cli)[1]
    files[-1].rename("alone.mlir")
    run = ("run", "alone.mlir", "--device", "cpu", "--gpu", "h100", "--seq", 50, "--check")
    cli.refuses(*run, says="--reference")
    assert "check passed" in cli(*run, "--reference", files[0]).stdout
    cli("graph", "-o", "other.mlir")
    cli.refuses(*run, "--reference", "other.mlir", says="different inputs or outputs")


def test_without_nvrtc_the_ptx_is_left_out(cli, no_nvrtc):
    assert "no PTX" in cli("emit", "--gpu", "h100", "--dump-dir", "d").stderr
    assert sorted(Path("d").iterdir())[-1].suffix == ".cu"


def test_other_files_are_kept_and_old_dumps_named(cli):
    Path("77-old.mlir").write_text("mine")
    assert "77-old.mlir" in cli("run", "--stage", 2, "--dump-dir", ".").stderr
    assert Path("77-old.mlir").read_text() == "mine"


def test_a_folder_that_cannot_be_made(cli):
    Path("file").touch()
    cli.refuses("emit", "--gpu", "h100", "--dump-dir", "file", says="can't create the folder")
