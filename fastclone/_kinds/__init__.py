"""A file for each kind of object that the general rules get wrong.

Each defines subclasses of `_graph.kind.Kind`. Importing this package imports them all.
"""

import pkgutil

from .._internals import forks

for _file in pkgutil.iter_modules(__path__):
    forks.import_module(f"{__name__}.{_file.name}")
