"""Everything that leans on the private parts of torch or CPython, a file per subject.

The files here import nothing from the rest of the package. Those in `copiers` build on it.
"""
