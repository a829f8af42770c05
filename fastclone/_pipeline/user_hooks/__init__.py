"""Mends what a class's own copy hook did past `clone`'s rules."""
