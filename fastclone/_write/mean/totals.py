"""Turns weights into the steps of a running mean."""

import math


class Totals:
    """The weights so far. Negative ones have their own, or the total could pass through zero."""

    def __init__(self) -> None:
        self.by_sign = {False: 0.0, True: 0.0}

    def step_for(self, weight: float) -> float:
        """How far a source moves the running mean of those with its sign. The first replaces it."""
        before = self.by_sign[weight < 0]
        self.by_sign[weight < 0] += weight
        if not (before and weight):
            return float(bool(weight))
        return min(weight / self.by_sign[weight < 0], math.nextafter(1, 0))
