"""Object graphs, read raw: what an object holds, and what it reaches."""

from .objects import *  # noqa: F403
from .walks import *  # noqa: F403
