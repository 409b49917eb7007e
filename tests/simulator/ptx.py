"""Turns an `asm` statement into calls of the functions in Instructions.h."""

import re

# For each instruction, its C++. {0} is its first operand, {t} a part of its name, and a vector
# operand is a list of its elements, or with `:&` of their addresses. An address loses its brackets.
_TYPE = r"(?P<t>f16|bf16|tf32|e4m3|s8)"
_HINTS = r"(?:\.L[12]::\w+)*"
_MODELS = {
    # Arithmetic. The approximations are as exact as the host's.
    r"ex2\.approx\.ftz\.f32": "{0} = sim::flushed(exp2f({1}))",
    r"lg2\.approx\.ftz\.f32": "{0} = log2f(sim::flushed({1}))",
    r"rcp\.approx\.ftz\.f32": "{0} = sim::flushed(1 / sim::flushed({1}))",
    r"(?P<t>sqrt|tanh|sin|cos)\.approx\.f32": "{0} = {t}f({1})",
    r"div\.full\.f32": "{0} = {1} / {2}",
    r"(?P<t>min|max)\.NaN\.f32": "{0} = {1} != {1} || {2} != {2} ? {1} + {2} : f{t}f({1}, {2})",
    r"(?P<op>min|max)\.NaN\.(?P<t>f16|bf16)x2": (
        "{0} = sim::extremesOfPairs(sim::Type::{t}, {1}, {2}, {op}(0, 1))"
    ),
    r"cvt\.rn\.(?P<t>f16|bf16)x2\.f32": "{0} = sim::pairOf(sim::Type::{t}, {1}, {2})",
    r"cvt\.rn\.satfinite\.e4m3x2\.f32": "{0} = sim::pairOf(sim::Type::e4m3, {1}, {2})",
    r"cvt\.rna\.tf32\.f32": (
        "{0} = {1} != {1} ? 0x7fffe000 : __float_as_uint({1}) + 0x1000 & ~0x1fff"
    ),
    r"cvt\.f32\.(?P<t>f16|bf16)": "{0} = sim::decode(sim::Type::{t}, {1})",
    r"cvt\.rn\.f16x2\.e4m3x2": (
        "{0} = sim::pairOf(sim::Type::f16, sim::decode(sim::Type::e4m3, {1} >> 8), "
        "sim::decode(sim::Type::e4m3, {1}))"
    ),
    r"fma\.rn\.(?P<t>f16|bf16)x2": "{0} = sim::fmaOfPairs(sim::Type::{t}, {1}, {2}, {3})",
    r"neg\.f16x2": "{0} = {1} ^ 0x80008000",
    r"lop3\.b32": "{0} = sim::lookUpBits({1}, {2}, {3}, {4})",
    r"prmt\.b32": "{0} = sim::permute({1}, {2}, {3})",
    r"mov\.b(?P<t>32|64)": "sim::move<{t} / 2>({0}, {1})",
    r"selp\.b32": "{0} = {3} ? {1} : {2}",
    r"setp\.eq\.b32": "{0} = {1} == {2}",
    r"setp\.ne\.b32": "{0} = {1} != {2}",
    r"setp\.lt\.s32": "{0} = int({1}) < int({2})",
    r"setp\.lt\.u32": "{0} = u32({1}) < u32({2})",
    r"bra": "goto {0}",
    # Memory.
    rf"ld\.global{_HINTS}\.[us](?P<t>8|16|32|64)": "{0} = sim::loadGlobal({1}, {t} / 8)",
    r"ld\.global\.f32": "{0} = __uint_as_float(sim::loadGlobal({1}, 4))",
    rf"ld\.global{_HINTS}\.v[24]\.[uf]32": "sim::loadGlobal({{{0:&}}}, {1})",
    r"st\.global\.v4\.u32": "sim::storeGlobal({0}, {{{1:&}}})",
    r"red\.global\.add(?:\.v4)?\.f32": "sim::addGlobal({0}, {{{1:&}}})",
    r"red(?:\.release\.gpu)?\.global\.add\.s32": "atomicAdd((int*){0}, {1})",
    r"ld\.acquire\.gpu\.global\.s32": "{0} = sim::loadWatched({1})",
    r"nanosleep\.u32": "sim::sleepUntilChanged()",
    r"atom\.global\.add\.u64": "{0} = atomicAdd((u64*){1}, {2})",
    r"atom\.global\.cas\.b64": (
        "{0} = sim::replace((u64*){1}, *(u64*){1} == {2} ? {3} : *(u64*){1})"
    ),
    r"ld\.shared(?:\.v[24])?\.[ub]32": "sim::loadShared({{{0:&}}}, {1})",
    r"st\.shared(?:\.v[24])?\.[ub]32": "sim::storeShared({0}, {{{1:&}}})",
    r"red\.shared\.add\.u32": "sim::addShared({0}, {1})",
    # Whole warps.
    r"elect\.sync": "{0} = sim::elect()",
    r"shfl\.sync\.bfly\.b32": "{0} = __shfl_xor_sync({4}, {1}, {2})",
    r"ldmatrix\.sync\.aligned\.m8n8\.x[24]\.shared\.b16": (
        "sim::loadMatrices({{{0:&}}}, {1}, false)"
    ),
    r"ldmatrix\.sync\.aligned\.m8n8\.x[24]\.trans\.shared\.b16": (
        "sim::loadMatrices({{{0:&}}}, {1}, true)"
    ),
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": "{0} = sim::transposeMatrix({1})",
    r"stmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16": "sim::storeMatrices({0}, {{{1:&}}})",
    rf"mma\.sync\.aligned\.m16n8k(?:8|16|32)\.row\.col\.[fs]32\.{_TYPE}\.(?P=t)\.[fs]32": (
        "sim::mma(sim::Type::{t}, {{{0:&}}}, {{{1:&}}}, {{{2:&}}}, {{{3:&}}})"
    ),
    # Barriers.
    r"bar\.sync": "sim::barrierSync({0}, {1})",
    r"bar\.arrive": "sim::barrierArrive({0}, {1})",
    r"bar\.red\.popc\.u32": "{0} = sim::barrierSync({1}, {2}, {3})",
    r"mbarrier\.init\.shared::cta\.b64": "sim::mbarrierInit({0}, {1})",
    r"mbarrier\.arrive\.shared::cta\.b64": "sim::mbarrierArrive({1}, 0)",
    r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64": "sim::mbarrierArrive({1}, {2})",
    r"mbarrier\.try_wait\.parity\.shared::cta\.b64": "sim::mbarrierWait({1}, {2}), {0} = true",
    # Asynchronous copies.
    rf"cp\.async\.c[ag]\.shared\.global{_HINTS}": "sim::copyAsync({0}, {1}, {2}, {3})",
    r"cp\.async\.commit_group": "sim::commitCopies()",
    r"cp\.async\.wait_group": "sim::waitForCopies({0})",
    r"cp\.async\.mbarrier\.arrive\.shared::cta\.b64": "sim::arriveAfterCopies({0})",
    r"cp\.async\.bulk\.tensor\.[45]d\.shared::cluster\.global\.mbarrier::complete_tx::bytes": (
        "sim::loadBox({0}, {1}, {{{2}}}, {3})"
    ),
    r"cp\.async\.bulk\.tensor\.[45]d\.global\.shared::cta\.bulk_group": (
        "sim::storeBox({0}, {{{1}}}, {2})"
    ),
    r"cp\.async\.bulk\.commit_group": "sim::commitBoxes()",
    r"cp\.async\.bulk\.wait_group\.read": "sim::waitForBoxes({0})",
    # Asynchronous matmuls, besides `_wgmma`.
    r"wgmma\.fence\.sync\.aligned": "sim::wgmmaFence()",
    r"wgmma\.commit_group\.sync\.aligned": "sim::commitMatmuls()",
    r"wgmma\.wait_group\.sync\.aligned": "sim::waitForMatmuls({0})",
    # There are no caches, proxies or register files here, and one launch ends before the next.
    r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32": "__syncwarp()",
    r"createpolicy\.fractional\.L2::evict_first\.b64": "{0} = 0",
    r"prefetch\.(?:tensormap|global\.L2)|cp\.async\.bulk\.prefetch\.tensor\.[45]d\.L2\.global": "",
    r"fence\.proxy\.async\.shared::cta|fence\.mbarrier_init\.release\.cluster": "",
    r"griddepcontrol\.(?:wait|launch_dependents)": "",
}
_WGMMA = rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k(?:16|32)\.[fs]32\.{_TYPE}\.(?P=t)"
_REGISTERS = {".pred": "bool", ".b16": "u16", ".b64": "u64"}
_CONSTRAINTS = {"h": "u16", "r": "u32", "l": "u64", "f": "float", "n": "u32"}


class NotModelledError(Exception):
    pass


class _Operand(list[str]):
    def __format__(self, spec: str) -> str:
        return ", ".join(spec + element for element in self)


def _wgmma(name: re.Match[str], operands: list[_Operand]) -> str:
    d, a, b, add, *numbers = operands
    scales, flags = [x[0] for x in numbers[:2]], [x[0] for x in numbers[2:]]
    if 2 * len(d) != int(name["n"]) or set(scales) - {"1"}:
        raise NotModelledError(f"{name[0]} with these operands isn't modelled")
    transposes = ", ".join(["0", "0", *flags][-2:])
    left = f"{{{a:&}}}" if len(a) > 1 else f"{a}"
    return f"sim::wgmma(sim::Type::{name['t']}, {{{d:&}}}, {left}, {b}, {{{add}, {transposes}}})"


def _instruction(text: str) -> str:
    if declared := re.fullmatch(r"\.reg (\S+) (.*)", text):
        return f"{_REGISTERS[declared[1]]} {declared[2]}"
    if labelled := re.fullmatch(r"(\w+:) (.*)", text):
        return f"{labelled[1]} {_instruction(labelled[2])}"
    if predicated := re.fullmatch(r"@(\S+) (.*)", text):
        return f"if ({predicated[1]}) {_instruction(predicated[2])}"
    name, _, rest = text.partition(" ")
    rest = re.sub(r"%(\d+)", r"operand\1", re.sub(r"[][]|_\|", "", rest))
    operands = [
        _Operand(re.findall(r"[^{},\s]+", x)) for x in re.findall(r"\{.*?\}|[^{},\s]+", rest)
    ]
    if found := re.fullmatch(_WGMMA, name):
        return _wgmma(found, operands)
    for pattern, code in _MODELS.items():
        if found := re.fullmatch(pattern, name):
            return code.format(*operands, **found.groupdict())
    raise NotModelledError(f"the instruction {name} isn't modelled")


def as_calls(text: str, bindings: list[tuple[str, str]]) -> str:
    """A C++ expression for `asm(text : bindings)`, each of which is a constraint and its value."""
    if not text:
        words = (f"sim::pin(&({value}))" for kind, value in bindings if kind in ("+f", "+r"))
        return f"({', '.join([*words, 'void()'])})"
    statements = [
        f"auto& operand{n} = {value}"
        if kind[0] in "=+"
        else f"auto operand{n} = ({_CONSTRAINTS[kind]})({value})"
        for n, (kind, value) in enumerate(bindings)
    ]
    body = re.sub(r"^\{(.*)\}$", r"\1", " ".join(text.split()))
    instructions = [_instruction(part.strip()) for part in body.split(";") if part.strip()]
    return f"[&] {{ {'; '.join(statements + instructions)}; }}()"
