"""Optimizers, the wrappers around them, and schedulers."""

from . import copying as copying
from . import restoring as restoring
