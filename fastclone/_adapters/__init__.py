"""How `clone` copies each family of objects that the copy protocol refuses or gets wrong.

A copier is a function `(policy, x)`. `registry` finds it by class, and loads its file on need.
"""
