"""FX, whose modules keep their generated code on a class of their own."""

from __future__ import annotations

from typing import Any

from .._graph.kind import Kind
from .._pipeline.cloner import Cloner
from .._restore.walk import Scope, Walk


class GraphModule(Kind, of=["torch.fx.graph_module.GraphModule"]):
    private_fields = frozenset(
        {"_graph", "_code", "_in_spec", "_out_spec", "_tracer_cls", "_tracer_extras"}
    )

    def copy(self, cloner: Cloner, x: Any) -> Any:
        old: Any = type(x)
        y = old.__new__(old)
        new = type(y)
        new.__name__ = old.__name__
        # The code is copied, not recompiled: the graph may have edits that the source does not run
        # yet.
        for name, value in vars(old).items():
            if name == "_wrapped_call":
                value = type(value)(new, value.cls_call)
            if name not in ("__dict__", "__weakref__"):
                setattr(new, name, value)
        return cloner.copy_structure(x, into=y)

    def restore(self, walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
        if live.code != saved.code:
            walk.complain(
                saved, "", "its graph has been edited. Take the snapshot's .clone() instead"
            )


class Graph(Kind, of=["torch.fx.graph.Graph"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.memo[id(x)] = x.__deepcopy__({})
        for old, new in zip(x.nodes, y.nodes, strict=True):
            cloner.remember(old, new)
            # The generated code, and tables of observers, know nodes by name.
            new.name = old.name
            new.meta = _with_new_containers(old.meta)
        y._tracer_extras, y._co_fields = x._tracer_extras, dict(x._co_fields)
        y.owning_module = cloner.rebind(x.owning_module)
        return y


def _with_new_containers(value: Any) -> Any:
    """Copies the containers in a node's `meta`, which passes edit, and shares what they hold."""
    if type(value) is dict:
        return {key: _with_new_containers(item) for key, item in value.items()}
    return type(value)(map(_with_new_containers, value)) if type(value) in (list, set) else value


class Node(Kind, of=["torch.fx.node.Node"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        cloner.copy(x.graph)
        return cloner.memo.get(id(x), x)
