"""Intervals and p-values for the difference of two scores. docs/compare.md describes the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05


@dataclass(frozen=True)
class Uncertainty:
    """Of an estimated difference."""

    stderr: float
    degrees_of_freedom: float = math.inf

    def test(self, difference: float) -> tuple[float, float, float]:
        """The ends of the 95% interval, and the two-sided p-value for "no difference"."""
        from scipy import special  # not scipy.stats, which takes a second to import

        if not self.stderr:
            return difference, difference, float(not difference)
        freedom = min(self.degrees_of_freedom, 1e9)  # as good as the normal distribution
        margin = float(special.stdtrit(freedom, 1 - ALPHA / 2)) * self.stderr
        return (
            difference - margin,
            difference + margin,
            2 * float(special.stdtr(freedom, -abs(difference) / self.stderr)),
        )


def paired(differences: NDArray[np.float64], *, flip: float = 0, spread: float = 0) -> Uncertainty:
    """Of the mean of the items' differences. This is the paired t-test, with a larger sum of squares.

    The plain test is too sure when few items change: if none does, its interval has no width. So two more items are
    counted in the sum of squares, one gained and one lost, as Bonett and Price do for paired proportions. They are as
    large as the largest difference. If no item changed, they are as large as `flip`, or else `spread`.

    `flip` is the difference between a wrong and a right answer, if answers are only that. Many samples of a few items
    say little about other items, so the sum of squares is at least that of one whole flip.
    """
    count = len(differences)
    largest = float(np.abs(differences).max()) or flip or spread
    squares = max(float(differences.var()) * count + 2 * largest * largest, flip * flip)
    return Uncertainty(math.sqrt(squares / (count - 1) / count), count - 1)


def of_sum(terms: Sequence[Uncertainty]) -> Uncertainty:
    """Of a sum of independent estimates, with the Welch-Satterthwaite degrees of freedom."""
    if not (stderr := math.hypot(*(term.stderr for term in terms))):
        return Uncertainty(0)
    inverse = sum((term.stderr / stderr) ** 4 / term.degrees_of_freedom for term in terms)
    return Uncertainty(stderr, 1 / inverse if inverse else math.inf)


def alpha_among(steps: int) -> float:
    """The level for one comparison with the best of several steps.

    The best is picked after seeing the scores, so any pair could have been the one compared (Bonferroni).
    """
    return ALPHA / max(1, math.comb(steps, 2))
