"""A fixed field of a schedule is taken by some kernel, or refused."""

import json
import re
from pathlib import Path

import pytest

BACKWARD = "--backward --lse --head-dim 64"


def emit(flags, schedule):
    return ("emit", "--gpu", "h100", *flags.split(), "--schedule", schedule)


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("", "loop=dkdvdq"),
        ("", "blockN=64,loop=gradient|dkdv"),
        ("", "splitBlocks=7"),
        ("", "splitFill=200"),
        ("--decode", "splits=1,splitFill=200"),
        ("--decode", "packedHeads=1"),
        ("--decode --kv-dtype int4 --head-dim 96", "stages=3"),
        ("--decode --kv-dtype int4 --head-dim 96", "spareSlot=1"),
        ("--fp8", "splits=4"),
        (BACKWARD, "splits=4"),
        (BACKWARD, "lazyMaximum=0"),
        (BACKWARD + " --deterministic", "loop=dkdvdq-warpgroup"),
        ("--backward --lse --head-dim 64 --v-dim 64 --gradients q", "loop=dkdv-split"),
    ],
)
def test_a_field_that_no_kernel_takes(cli, flags, schedule):
    cli.refuses(
        *emit(flags, schedule),
        says=f"no kernel takes {re.escape(schedule.split(',')[-1])}: .*leave",
    )


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("", "family=hopper,loop=forward,splits=1,splitBlocks=1,packedHeads=0"),
        ("--decode --kv-heads 4", "packedHeads=1,splits=4,splitBlocks=7,splitFill=200"),
        ("--backward --head-dim 64", "loop=dkdv,lazyMaximum=0"),  # each by another kernel
    ],
)
def test_fields_that_are_taken(cli, flags, schedule):
    assert "__global__" in cli(*emit(flags, schedule)).stdout


def test_a_part_is_for_its_own_kernel(cli):
    cli(*emit(BACKWARD, "loop=dkdv;blockN=64"))
    cli.refuses(*emit(BACKWARD, "loop=dkdv;loop=dkdv"), says="part 2 .*no kernel takes loop=dkdv")


def test_a_field_in_a_dump(cli):
    cli("emit", "--gpu", "h100", "--dump-dir", "dump")
    (dump,) = Path("dump").glob("*choose-schedule.mlir")
    dump.write_text(dump.read_text().replace("loop=forward", "loop=dkdv"))
    cli.refuses("emit", dump, "--gpu", "h100", says="no kernel takes loop=dkdv")


def test_a_graph_with_no_attention(cli):
    Path("rows.mlir").write_text("""
        attn.graph @rows(%x: [B, H, M, 64] f16) -> (out) {
          %out = attn.cast %x : [B, H, M, 64] f16 to bf16
          attn.return %out : [B, H, M, 64] bf16
        }""")
    cli("emit", "rows.mlir", "--gpu", "h100")
    cli.refuses(*emit("rows.mlir", "blockM=64"), says="no kernel takes blockM=64.*no attention")
    cli.refuses(*emit("rows.mlir", "blocks=64"), says="no field 'blocks'")


def test_a_whole_schedule_may_name_every_field(cli):
    flags = "--decode --kv-dtype int4 --head-dim 96"
    cuda = cli("emit", "--gpu", "h100", *flags.split()).stdout
    fields = dict(re.findall(r"(\w+)=(\w+)", re.search(r"// family=.*\n(//.*\n)*", cuda)[0]))
    fields |= {"stages": 2, "splits": 1, "splitFill": 200}
    assert (
        "splitFill=200" in cli(*emit(flags, ",".join(f"{k}={v}" for k, v in fields.items()))).stdout
    )


def test_a_stored_request_keeps_such_a_field(cli):
    request = {"attention": {"dtype": "bf16", "head_size": 16}, "schedule": "splitBlocks=7"}
    Path("list.jsonl").write_text(json.dumps(request))
    cli("bundle", "--from", "list.jsonl", "--gpu", "h100", "-o", "first")
    cli("bundle", "--from", "first", "--gpu", "h100", "-o", "second")
    assert "with splitBlocks=7" in cli("bundle", "--list", "second").stdout
    flags = ("--head-dim", 16, "--gpu", "h100", "--schedule", "splitBlocks=7", "-o", "third")
    cli.refuses("bundle", *flags, says="no kernel takes splitBlocks=7")


def test_key_weights_under_a_score_leave_the_output_to_tma(cli):
    flags = "--key-weights", "--score", "s * 2", "--schedule", "storeColumns=64;"
    assert "storeAsync(outMap" in cli("emit", "--gpu", "h100", *flags).stdout


@pytest.mark.parametrize(
    ("schedule", "chosen"),
    [
        ("family=ampere", "family=ampere"),
        ("bandRows=16", "family=ampere"),
        ("family=hopper", "family=hopper"),
    ],
)
def test_the_family_is_named_or_follows_from_the_bands(cli, schedule, chosen):
    assert f"// {chosen}, loop=forward" in cli(*emit("", schedule)).stdout


def test_the_cheapest_of_several_loops_is_taken(cli):
    assert "loop=dkdv," in cli(*emit(BACKWARD, "loop=gradient|dkdv")).stdout


@pytest.mark.parametrize(
    ("gpu", "schedule", "says"),
    [
        ("a100", "family=hopper", "only a Hopper GPU"),
        ("h100", "family=hopper,bandRows=16", "a warpgroup takes 64"),
        ("h100", "family=ampere,bandRows=64", "a warp takes 16 or 32"),
        ("h100", "loop=shared-p", "loop=shared-p is for"),
        ("h100", "loop=fast", "loop must be one of forward, shared-p"),
        ("h100", "blockN=64|128", "blockN takes one value"),
        ("h100", "joins=2", "no field 'joins'"),
    ],
)
def test_a_family_or_loop_that_cannot_be_had(cli, gpu, schedule, says):
    cli.refuses("emit", "--gpu", gpu, "--schedule", schedule, says=says)


@pytest.mark.parametrize(
    ("flags", "schedule", "says"),
    [
        ("--head-dim 96", "loop=dkdvdq", "needs a head size of 128, or up to 64"),
        ("--deterministic", "loop=dkdvdq", "deterministic"),
        ("", "loop=forward", "this is a backward pass"),
    ],
)
def test_the_reason_that_a_backward_pass_refuses_a_loop(cli, flags, schedule, says):
    cli.refuses(*emit(f"--lse --backward {flags}", schedule), says=says)
