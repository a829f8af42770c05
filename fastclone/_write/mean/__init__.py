"""The weighted mean of several states: in one pass where it can be, and else as a running mean.

Both take the same steps, so sources in a list and sources from a generator give the same bits.
"""

from .one_pass import in_one_pass
from .reader import Reader, State
from .running import RunningMean

__all__ = ["Reader", "RunningMean", "State", "in_one_pass"]
