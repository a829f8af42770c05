"""Mends what a class's own copy hook did past `clone`'s rules. `mend` is the only way in."""
