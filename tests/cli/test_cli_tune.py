"""`attnc tune` and the tuning file: on the mock driver, and on a GPU."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[1] / "runtime/samples/format1.tuning.json"
SMALL = ("--head-dim", 16, "--heads", 2, "--seq", 64)
THREE = (*SMALL, "--candidates", 3, "--seconds", 0.01)


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def cast(cli, build_dir, shared_cache, monkeypatch):
    """Gives the kernels their roles, in the order of loading. The file is ./tuning.json."""
    mock = build_dir / "tests/mock"
    if not (mock / "libcuda.so.1").exists():
        pytest.skip("needs the mock driver, which is built with the C++ tests")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(mock), prepend=os.pathsep)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(shared_cache))
    monkeypatch.setenv("ATTNC_TUNING", "tuning.json")
    monkeypatch.setenv("MOCK_KERNEL_MICROSECONDS", "1000")
    return lambda *roles: monkeypatch.setenv("MOCK_MODULES", ",".join(map(str, roles)))


def tune(cli, *flags):
    (result,) = json.loads(cli("tune", "--json", *flags).stdout)["graphs"]
    return result


def schedules(result):
    return [candidate["schedule"] for candidate in result["candidates"]]


def fields(schedule):
    return dict(field.split("=") for field in schedule.split(","))


def winners():
    return json.loads(Path("tuning.json").read_text())["winners"]


def edit(**changes):
    Path("tuning.json").write_text(json.dumps({"format": 2, "winners": [winners()[0] | changes]}))


def cubin(cli, *flags):
    """The machine code that an application gets, with the notes on the way."""
    result = cli("bundle", "--gpu", "h100", "-o", "b", *flags)
    return Path("b").read_bytes().partition(b"\x7fELF")[2], result.stderr


def test_without_a_gpu_it_points_to_explain(cli, no_gpu):
    cli.refuses("tune", says=["tune needs a GPU", "attnc explain"])


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--candidates", "0"], "--candidates"),
        (["--candidates", "2k"], "from 1 to 1000"),
        (["--seconds", "0"], "above 0"),
        (["--tolerance", "-1"], "from 0 up"),
        (["--deterministic"], "add --backward"),
        (["--schedule", "blockM=64;", "--stages", 2], "a part for each kernel"),
    ],
)
def test_bad_flags_are_refused(cli, flags, says):
    cli.refuses("tune", *flags, says=says)


def test_the_winner_serves_bundles_and_bench_unless_a_schedule_is_given(cli, cast, monkeypatch):
    usual, _ = cubin(cli, *SMALL)
    cast(1000, 1200, 800)
    result = tune(cli, *THREE)
    default, _, fast = schedules(result)
    assert [c["seconds"] for c in result["candidates"]] == pytest.approx([1e-3, 1.2e-3, 8e-4])
    assert all(c["predicted_seconds"] > 0 for c in result["candidates"])
    assert (result["winner"], result["default_over_winner"]) == (2, pytest.approx(1.25))
    assert [entry["schedule"] for entry in winners()] == [fast]

    assert cubin(cli, *SMALL)[0] == cubin(cli, *SMALL, "--schedule", fast)[0] != usual
    given, _ = cubin(cli, *SMALL, "--schedule", default)
    assert given != cubin(cli, *SMALL)[0]
    (timed,) = json.loads(cli("bench", "--json", *SMALL).stdout)["graphs"]
    assert fields(timed["schedule"]).items() <= fields(fast).items()
    assert "tuned" not in cli("bundle", "--gpu", "h200", "-o", "b", *SMALL).stderr
    assert "tuned" not in cubin(cli, "--head-dim", 16, "--seq", 1024)[1]
    monkeypatch.setenv("ATTNC_TUNING", "off")
    assert cubin(cli, *SMALL)[0] == usual
    assert cubin(cli, *SMALL, "--schedule", default)[0] == given
    cli.refuses("tune", *THREE, says="ATTNC_TUNING is off")


def test_a_dry_run_keeps_nothing(cli, cast):
    cast(1000, 500)
    text = cli("tune", "--dry-run", *THREE).stdout
    assert re.search(r"winner +500.0 us", text)
    assert "2.000 times" in text
    assert not os.listdir()


def test_a_win_within_noise_is_no_win(cli, cast, monkeypatch):
    cast(1000, 995, 1000)
    assert tune(cli, *THREE)["winner"] == 0
    cast(1000, "", 2000)  # faster at the median, but slower in a third of the rounds
    monkeypatch.setenv("MOCK_KERNEL_MICROSECONDS", "900,900,900,900,1200,1200")
    result = tune(cli, *THREE)
    assert result["candidates"][1]["final_seconds"] == pytest.approx(9e-4)
    assert result["winner"] == 0


def test_a_candidate_that_is_wrong_or_does_not_run_is_dropped(cli, cast):
    cast(1000, "10wrong", "10idle", "refused", "900close")
    result = tune(cli, *SMALL, "--candidates", 5)
    _, wrong, idle, refused, close = result["candidates"]
    assert "is wrong: 'out'" in wrong["dropped"]
    assert "is wrong" in idle["dropped"]
    assert "doesn't run" in refused["dropped"]
    assert wrong["seconds"] is None
    assert (result["winner"], close["dropped"]) == (4, None)
    assert close["error"] > 0


def test_results_that_are_all_nan_check_nothing(cli, cast):
    cast("1000idle")
    cli.refuses("tune", *THREE, says="all NaN")


@pytest.mark.parametrize(("role", "says"), [("faults", "it faulted"), ("hangs", "it hung")])
def test_it_outlives_a_kernel_that_loses_the_gpu(cli, cast, shared_cache, monkeypatch, role, says):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(shutil.copytree(shared_cache, "cache")))
    cast(1000, 800, role)
    result = tune(cli, *THREE, "--dry-run")
    assert result["winner"] == 1
    assert says in result["candidates"][2]["dropped"]


def test_a_fault_that_cannot_be_remembered_ends_it(cli, cast, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_SIZE", "0")
    cast(1000, "faults")
    cli.refuses("tune", *THREE, says=["candidate family", "it faulted"])
    cast("faults")
    cli.refuses("tune", *THREE, says="default schedule")


def test_a_shorter_search_keeps_a_better_winner(cli, cast):
    cast(1000, 1200, 800)
    fast = schedules(tune(cli, *THREE))[2]
    cast(1000, 800)
    assert schedules(tune(cli, *SMALL, "--candidates", 1))[1] == fast
    assert [entry["schedule"] for entry in winners()] == [fast]


def test_an_interrupt_keeps_the_best_so_far(cli, cast):
    cast(1000, 800)
    terminal, its_end = pty.openpty()
    command = [cli.program, "tune", "--json", *map(str, SMALL), "--candidates", "300"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=its_end) as process:
        os.close(its_end)
        shown = b""
        while b"] 2/" not in shown:
            shown += os.read(terminal, 1000)
        process.send_signal(signal.SIGINT)
        os.set_blocking(terminal, False)
        output = None
        while output is None:
            with contextlib.suppress(OSError):
                os.read(terminal, 1 << 16)
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = process.communicate(timeout=0.05)
    os.close(terminal)
    (result,) = json.loads(output)["graphs"]
    assert (process.returncode, result["interrupted"]) == (130, True)
    assert "stopped" in result["candidates"][-1]["dropped"]
    assert winners()[0]["schedule"] == schedules(result)[1]


def test_tuners_at_once_all_keep_their_winners(cli, cast):
    command = [cli.program, "tune", *map(str, SMALL), "--candidates", "1", "--batch"]
    running = [subprocess.Popen([*command, str(n)], stdout=subprocess.DEVNULL) for n in range(1, 7)]
    assert [process.wait() for process in running] == 6 * [0]
    batches = [entry["request"]["attention"]["batch_hint"] for entry in winners()]
    assert sorted(batches) == [1, 2, 3, 4, 5, 6]


def test_the_cache_leaves_the_file_alone(cli, cast, shared_cache, monkeypatch):
    monkeypatch.delenv("ATTNC_TUNING")
    monkeypatch.setenv("ATTNC_CACHE_DIR", "cache")
    monkeypatch.setenv("ATTNC_CACHE_SIZE", "1")
    kept = Path(tune(cli, *SMALL, "--candidates", 1)["file"])
    before = kept.read_text()
    cli("emit", *SMALL, "--gpu", "h100")
    cli("cache", "clear")
    assert (kept.parent.name, kept.read_text()) == ("cache", before)


@pytest.mark.parametrize("text", ["", '{"format": 1, "winners": [{"gpu', "[]", '{"format": 1}'])
def test_a_damaged_file_is_ignored_and_then_moved_aside(cli, cast, text):
    Path("tuning.json").write_text(text)
    Path("tuning.json.damaged-1").write_text("older")
    assert cli("run", *SMALL).stderr.count("ignoring the tuning file tuning.json") == 1
    assert "damaged-2" in cli("tune", *THREE).stderr
    assert [Path(f"tuning.json.damaged-{n}").read_text() for n in (1, 2)] == ["older", text]
    assert len(winners()) == 1


def test_a_newer_file_is_ignored_and_never_written(cli, cast):
    Path("tuning.json").write_text('{"format": 3}')
    assert "format 3, which is newer" in cli("run", *SMALL).stderr
    cli.refuses("tune", *THREE, says=["format 3", "ATTNC_TUNING"])
    assert (os.listdir(), Path("tuning.json").read_text()) == (["tuning.json"], '{"format": 3}')


def test_what_a_later_release_added_is_kept(cli, cast):
    tune(cli, *THREE)
    later = winners()[0] | {"clock": 1980}
    Path("real.json").write_text(json.dumps({"format": 1, "site": "a", "winners": [later]}))
    os.remove("tuning.json")
    os.symlink("real.json", "tuning.json")
    assert "ignoring winner 1" in cli("tune", *THREE).stderr
    stored = json.loads(Path("real.json").read_text())
    assert (stored["site"], stored["winners"][0], len(stored["winners"])) == ("a", later, 2)


@pytest.mark.parametrize("schedule", ["warps=4", "blockM=256,blockN=256", "stages=2;stages=2"])
def test_a_winner_that_no_longer_fits_gives_way(cli, cast, schedule):
    usual, _ = cubin(cli, *SMALL)
    tune(cli, *THREE)
    edit(schedule=schedule)
    assert cubin(cli, *SMALL)[0] == usual
    assert cli("run", *SMALL).stderr.count("gets its default schedule") == 1
    assert "doesn't compile" in tune(cli, *THREE)["candidates"][1]["dropped"]
    assert winners()[0]["schedule"] != schedule


def test_tuning_into_a_file_of_format_1_migrates_its_winners(cli, cast):
    shutil.copy(SAMPLE, "tuning.json")
    old = winners()
    tune(cli, *THREE)
    assert json.loads(Path("tuning.json").read_text())["format"] == 2
    assert len(winners()) == len(old) + 1
    for before, after in zip(old, winners(), strict=False):
        assert after | {"schedule": ""} == before | {"schedule": ""}
    parts = [part for winner in winners()[:-1] for part in winner["schedule"].split(";")]
    loops = [fields(part)["loop"] for part in parts]
    assert loops == ["forward", "forward|gradient", "dkdv", "gradient"]


def test_the_candidates_for_decoding_differ_in_blocks_and_splits(cli, cast):
    flags = "--head-dim", 16, "--decode", "--page-size", 16, "--append", "--candidates", 6
    tried = [fields(schedule) for schedule in schedules(tune(cli, *flags))]
    assert len({(s["blockM"], s["blockN"]) for s in tried}) >= 3
    assert len({s["splitFill"] for s in tried}) >= 2


def test_fixed_fields_hold_for_all_but_the_default(cli, cast):
    usual = schedules(tune(cli, *THREE, "--dry-run"))[0]
    default, *others = schedules(tune(cli, *THREE, "--block-n", 16))
    assert default == usual
    assert [fields(schedule)["blockN"] for schedule in others] == ["16", "16"]


def test_a_batch_invariant_graph_keeps_its_bits(cli, cast):
    flags = "--head-dim", 16, "--decode", "--batch-invariant"
    cast(1000, "500close", 900)
    result = tune(cli, *flags, "--candidates", 3)
    for name in "blockM", "blockN", "lazyMaximum", "splits", "splitBlocks", "splitFill":
        assert len({fields(schedule)[name] for schedule in schedules(result)}) == 1
    assert "bits must be the same" in result["candidates"][1]["dropped"]
    assert result["winner"] == 2
    assert "tuned schedule" in cli("bench", *flags).stderr
    edit(compiler="another")
    assert "another build" in cli("run", *flags).stderr


def test_each_kernel_of_a_backward_pass_gets_its_own_schedule(cli, cast):
    flags = *SMALL, "--backward", "--deterministic"
    cast(1, 1000, 900, 950, 800)  # first the forward pass
    result = tune(cli, *flags, "--candidates", 3)
    default, first, second, both = (schedule.split(";") for schedule in schedules(result))
    assert (first[1:], second[0], both) == (default[1:], default[0], [first[0], *second[1:]])
    assert result["winner"] == 3
    assert "serve 1 of the kernels" in cubin(cli, *flags)[1]
    assert "tuned" not in cubin(cli, *SMALL, "--backward")[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        ["--seq", "1k", "--causal"],
        ["--seq", 512, "--backward"],
        [
            "--decode",
            "--batch",
            8,
            "--kv-heads",
            2,
            "--kv-seq",
            "2k",
            "--page-size",
            16,
            "--append",
        ],
    ],
)
def test_on_a_gpu_every_candidate_is_right_and_timed(cli, flags):
    result = tune(cli, "--heads", 8, *flags, "--candidates", 4, "--seconds", 0.02)
    assert len(result["candidates"]) >= 4
    for candidate in result["candidates"]:
        assert candidate["dropped"] is None
        assert 1e-6 < candidate["seconds"] < 1e-2
    assert result["misses_l2"]
    assert 1 <= result["default_over_winner"] < 5
