"""What calling a torch.nn.Module does around its `forward`."""

from typing import Any

import torch
from torch.nn.modules import module as registry

from attnc._ir.nodes import current
from attnc.torch._trace.proxies import observe

CALLS = torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl


def _kinds_of_hooks(real: Any) -> tuple[bool, bool]:
    forward = (
        real._forward_pre_hooks
        or real._forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_forward_hooks
    )
    backward = (
        real._backward_pre_hooks
        or real._backward_hooks
        or registry._global_backward_pre_hooks
        or registry._global_backward_hooks
    )
    return bool(forward), bool(backward)


def _hooks(module: Any, kind: str) -> list[tuple[Any, bool]]:
    """In the order in which they run, each with whether it takes the keywords."""
    found = []
    shared = f"_global_{kind}"
    for name, of_all in (shared, True), (f"_{kind}", False):
        hooks, with_keywords = (
            module.traced_capture.constant(getattr(registry, x, ()), "hooks")
            if of_all
            else getattr(module, x)
            for x in (name, f"{name}_with_kwargs")
        )
        found += [(hook, key in with_keywords) for key, hook in hooks.items()]
    return found


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`module` is a proxy. Its hooks are traced as its `forward` is."""
    has_forward_hooks, has_backward_hooks = observe(module, _kinds_of_hooks)
    if has_backward_hooks:
        current().alters_gradients = "a module with backward hooks"
    if not has_forward_hooks:
        return module.forward(*args, **kwargs)
    for hook, takes_keywords in _hooks(module, "forward_pre_hooks"):
        changed = hook(module, args, kwargs) if takes_keywords else hook(module, args)
        if changed is not None and takes_keywords:
            args, kwargs = changed
        elif changed is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for hook, takes_keywords in _hooks(module, "forward_hooks"):
        changed = hook(module, args, *[kwargs] * takes_keywords, result)
        result = result if changed is None else changed
    return result
