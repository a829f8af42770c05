"""Words the error for two sides that do not fit, with a way out that the failed call has."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._errors import CloneError

# A name, and what is wrong with it.
Problem = tuple[str, str]

MISSING = "missing from the source"
UNEXPECTED = "not in the target"
UNEXPECTED_GROUP = f"{UNEXPECTED}, and holds a group of its own"
_OF_NAME_OR_SHAPE = re.compile(
    rf"{MISSING}|{UNEXPECTED}|missing from the snapshot|not in the snapshot|shape [^.]*"
)


class Terms(NamedTuple):
    """What the caller knows the two sides as, and what to do if names or shapes differ."""

    source: str = "source"
    target: str = "target"
    advice: str = "Both sides need the same names and shapes. skip=error.paths leaves these out."
    # The argument that leaves a part out.
    option: str = "skip="


_SAME_MODEL = "Pass the model that the EMA was made from. If its layers changed, make a new EMA."
COPYING = Terms()
SWAPPING = Terms("b", "a")
UPDATING = Terms("the model", "the average", _SAME_MODEL)
APPLYING = Terms("the average", "the model", _SAME_MODEL)
AVERAGING_INTO = Terms("the mean", "into=")
RESTORING = Terms(
    "the snapshot",
    advice="Pass what the snapshot was taken of. For some of a module's weights, use "
    "copy_into(target, snapshot, skip=...).",
    option="drop=",
)


def averaging(position: int) -> Terms:
    advice = "All sources need the same names and shapes. skip= leaves out a part of source 0."
    return Terms(f"source {position}", "source 0", advice)


def raise_if_any(problems: list[Problem], terms: Terms = COPYING) -> None:
    if not problems:
        return
    problems = list(dict.fromkeys(problems))
    source, target = (
        f"the {role}" if term == role else f"{term} (the {role})"
        for term, role in ((terms.source, "source"), (terms.target, "target"))
    )
    lines = [f"{source} does not fit {target}, which is unchanged:"]
    lines += (f"  {n or '(root)'}: {what.replace('skip=', terms.option)}" for n, what in problems)
    # Last, where a terminal still shows it after hundreds of names.
    if advice := _for_nesting(problems):
        lines.append(advice)
    elif all(name and _OF_NAME_OR_SHAPE.fullmatch(what) for name, what in problems):
        lines.append(terms.advice)
    raise CloneError("\n".join(lines), *dict.fromkeys(name for name, _ in problems))


def _for_nesting(problems: list[Problem]) -> str | None:
    """If the weights are there, but one side has them further in."""
    missing, unexpected, groups = (
        [name for name, what in problems if what == wanted]
        for wanted in (MISSING, UNEXPECTED, UNEXPECTED_GROUP)
    )
    if missing and groups:
        entries = " or ".join(f"[{name!r}]" for name in groups)
        return f"If the source is a whole checkpoint, pass only the model's entry: {entries}."
    for side, inner, outer in (("source", missing, unexpected), ("target", unexpected, missing)):
        if (prefix := _prefix_for(inner, outer)) is None:
            continue
        if "n_averaged" in outer:
            return f"The {side} has the names of an EMA. Pass its .module, which is the average."
        return (
            f"The {side} has these names under {prefix!r}. Pass that submodule, or remove the "
            "prefix from the keys of its state dict."
        )
    return None


def _prefix_for(inner: list[str], outer: list[str]) -> str | None:
    """One that turns each name of `inner` into a name of `outer`."""
    known = set(outer)
    found = (name.removesuffix(inner[0]) for name in outer if name.endswith(f".{inner[0]}"))
    fitting = (prefix for prefix in found if all(prefix + name in known for name in inner))
    return next(fitting, None) if inner else None
