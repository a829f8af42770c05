"""Corrects what a class's own copy hook did outside `clone`'s rules. `mend` is the entry point."""
