"""The ctypes mirror of the C API against attnc.h, as a C compiler reads that."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from attnc import _library

HEADER = Path(__file__).resolve().parents[2] / "runtime/include/attnc/attnc.h"
STRUCTS = {
    "attnc_" + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower(): value
    for name, value in vars(_library).items()
    if isinstance(value, type) and issubclass(value, ctypes.Structure)
}


def bodies():
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    return dict(re.findall(r"typedef struct (\w+) {(.*?)}", text, re.DOTALL))


def assert_in_c(conditions):
    compiler = shutil.which("clang-22") or shutil.which("cc") or pytest.skip("needs a C compiler")
    source = "".join(f'_Static_assert({each}, "{each}");\n' for each in conditions)
    command = [compiler, "-xc", "-std=c11", "-fsyntax-only", "-include", HEADER, "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_struct_is_mirrored():
    assert set(STRUCTS) == set(bodies())


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_has_the_headers_layout(name):
    struct = STRUCTS[name]
    # By name too, since a last field can hide in the padding.
    declared = re.findall(r"(\w+)(?:\[\d+\])?;", bodies()[name])
    assert [field for field, _ in struct._fields_] == declared
    conditions = [f"sizeof({name}) == {ctypes.sizeof(struct)}"]
    for field, kind in struct._fields_:
        member = f"(({name}*)0)->{field}"
        conditions += [
            f"offsetof({name}, {field}) == {getattr(struct, field).offset}",
            f"sizeof({member}) == {ctypes.sizeof(kind)}",
            f"_Generic({member}, double: 1, default: 0) == {int(kind is ctypes.c_double)}",
        ]
    assert_in_c(conditions)


def test_constants_have_the_headers_values():
    constants = {
        name: value
        for name, value in vars(_library).items()
        if name.isupper() and isinstance(value, int)
    }
    assert "KEYS_PAGED" in constants
    assert_in_c(f"ATTNC_{name} == {value}" for name, value in constants.items())
