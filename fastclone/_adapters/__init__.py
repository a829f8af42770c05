"""Everything that leans on the private parts of torch or CPython, a file per kind.

`stock`, `memory` and `dynamo` serve the whole pipeline. The others each copy one family of objects
for `clone`, and `registry` loads them on need.
"""
