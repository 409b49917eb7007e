"""PyTorch's `flex_attention` is one node with two graphs. This gives it a form that fuses."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from attnc._errors import UnsupportedError
from attnc._ir.nodes import active
from attnc.torch._backend.extraction import Extraction, refusal
from attnc.torch._backend.memory import Memory
from attnc.torch._backend.nodes import value_of
from attnc.torch._compile.described import graphs
from attnc.torch._compile.op_calls import digest_of
from attnc.torch._eager.block_mask import UNLIMITED, build_table
from attnc.torch._trace import attentions


def _mod(digest: str, captured: Any) -> attentions.Mod:
    return lambda *indices: graphs[digest](None, *indices, *captured)


def attend(operands: Any, scale: float, score: Any, mask: Any, blocks: Any, wanted: Any) -> Any:
    """On the tracer's stand-ins."""
    query, key, value = operands
    if active.get(None) is None:  # PyTorch asks only for the shapes
        rows = query.new_empty(query.shape[:3], dtype=torch.float32)
        return query.new_empty((*rows.shape, value.shape[3])), rows, rows
    mods: Any = (None, (*blocks, _mod(*mask))) if blocks else (_mod(*mask), None)
    grouped = query.shape[1] != key.shape[1]
    lse, maximum = wanted
    return attentions.flex_attention(
        query, key, value, _mod(*score), mods[0], mods[1], scale, grouped, False, lse, maximum
    )


def table_of(lists: list[Tensor], key: Tensor, columns: int) -> Tensor:
    return build_table(lists, (key.shape[2] + columns - 1) // columns)


def take_flex(module: GraphModule, call: Node) -> None:
    """Raises attnc.UnsupportedError if it doesn't fuse."""
    graph = module.graph
    args: Any = call.args
    query, key, value, score, blocks, scale, _, score_inputs, mask_inputs = args
    lists = [x for x in blocks[2:6] if x is not None]
    rows, columns = [x for x in blocks[6:] if isinstance(x, int)][:2]
    users: dict[Any, Node] = {user.args[1]: user for user in call.users}
    if any(user.target is not operator.getitem for user in call.users):
        raise refusal(call, "its results are used as a whole")

    def add(function: Any, *operands: Any, like: Any = None) -> Node:
        node = graph.call_function(function, operands)
        given = map_arg(operands, value_of)
        node.meta = call.meta | {"example_value": function(*given) if like is None else like}
        return node

    with graph.inserting_before(call), value_of(query).fake_mode:
        has_blocks = min(rows, columns) < UNLIMITED
        table = (add(table_of, lists, key, columns), rows, columns) if has_blocks else None
        mods = [
            (digest_of(getattr(module, mod.target)), inputs)
            for mod, inputs in ((score, score_inputs), (blocks[-1], mask_inputs))
        ]
        wanted = 1 in users, 2 in users
        whole = add(attend, (query, key, value), scale, *mods, table, wanted, like=value_of(call))
        parts = {n: add(operator.getitem, whole, n) for n in users}
        # PyTorch's node has its LSE and its maximum to the base 2.
        results = {n: add(operator.mul, x, math.log2(math.e)) if n else x for n, x in parts.items()}
    for n, user in users.items():
        user.replace_all_uses_with(results[n])
    try:
        members = {whole, *parts.values()}
        Extraction(members, members, Memory(graph)).replace(module)
    except UnsupportedError:
        for n, user in users.items():
            results[n].replace_all_uses_with(user)
        for node in reversed([whole, *parts.values(), *(x for n, x in results.items() if n)]):
            graph.erase_node(node)
        raise
    for node in (*users.values(), call):
        graph.erase_node(node)
