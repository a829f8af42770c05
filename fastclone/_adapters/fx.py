"""FX, whose modules keep their generated code on a class of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy


def copy_module(policy: Policy, x: Any) -> Any:
    old: Any = type(x)
    y = old.__new__(old)
    new = type(y)
    new.__name__ = old.__name__
    # Not recompiled: the graph may have edits that the source does not run yet.
    for name, value in vars(old).items():
        if name == "_wrapped_call":
            value = type(value)(new, value.cls_call)
        if name not in ("__dict__", "__weakref__"):
            setattr(new, name, value)
    return policy.copy_structure(x, into=y)


def copy_graph(policy: Policy, x: Any) -> Any:
    y = policy.memo[id(x)] = x.__deepcopy__({})
    for old, new in zip(x.nodes, y.nodes, strict=True):
        policy.remember(old, new)
        # The generated code, and tables of observers, know nodes by name.
        new.name = old.name
        new.meta = _with_new_containers(old.meta)
    y._tracer_extras, y._co_fields = x._tracer_extras, dict(x._co_fields)
    y.owning_module = policy.rebind(x.owning_module)
    return y


def _with_new_containers(value: Any) -> Any:
    """Passes edit the containers in `meta`. What they hold, such as fake tensors, is fixed."""
    if type(value) is dict:
        return {key: _with_new_containers(item) for key, item in value.items()}
    return type(value)(map(_with_new_containers, value)) if type(value) in (list, set) else value


def copy_node(policy: Policy, x: Any) -> Any:
    policy.copy(x.graph)
    return policy.memo.get(id(x), x)
