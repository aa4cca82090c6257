"""Seeded simulations of the paired test."""

import numpy as np
import pytest
from scipy.special import expit, logit

from onsave.scores.significance import ALPHA, Uncertainty, alpha_among, of_sum, paired

EQUAL = ("none", "other items")
# How the second model's chance on each item follows from the first's.
CHANGES = {
    "none": lambda chances, random: chances,
    "other items": lambda chances, random: random.permutation(chances.ravel()).reshape(chances.shape),
    "all a little better": lambda chances, random: expit(logit(chances) + 1),
    "a few items solved": lambda chances, random: np.where(random.random(chances.shape) < 0.05, 1, chances),
}


def simulate(items, samples, accuracy, similarity, change, trials):
    """The shares of trials that call the models different, and in which the interval covers the truth.

    With a low `similarity`, most items are nearly always right or nearly always wrong.
    """
    random = np.random.default_rng(0)
    first = random.beta(accuracy * similarity, (1 - accuracy) * similarity, (trials, items))
    second = CHANGES[change](first, random)
    truth = 0 if change in EQUAL else (second - first).mean()
    differences = (random.binomial(samples, second) - random.binomial(samples, first)) / samples
    low, high, p = np.array([paired(row, flip=1).test(row.mean()) for row in differences]).T
    assert ((p < ALPHA) == ((low > 0) | (high < 0))).all()
    return (p < ALPHA).mean(), ((low <= truth) & (truth <= high)).mean()


@pytest.mark.slow
@pytest.mark.parametrize("samples", [1, 16])
@pytest.mark.parametrize("items", [30, 200, 1000])
def test_equal_models_are_rarely_called_different_and_the_interval_covers_the_truth(items, samples):
    for accuracy, similarity in [(0.05, 0.3), (0.05, 20), (0.5, 2)]:
        for change in CHANGES:
            different, covered = simulate(
                items, samples, accuracy, similarity, change, 4000 if change in EQUAL else 1500
            )
            assert covered >= 0.93, (accuracy, similarity, change)
            assert different <= 0.06 or change not in EQUAL, (accuracy, similarity, change)


@pytest.mark.parametrize(("items", "samples"), [(30, 16), (200, 1)])
def test_a_real_difference_is_found(items, samples):
    assert simulate(items, samples, 0.5, 2, "all a little better", trials=200)[0] > 0.9


@pytest.mark.parametrize("items", [30, 200, 1000])
def test_the_interval_covers_rare_gains_although_often_no_item_changes(items):
    """Exact, over the binomial distribution of the number of items gained."""
    from scipy.stats import binom

    gains = np.arange(min(items, 60) + 1)
    low, high, _ = np.array([paired((np.arange(items) < n) * 1.0, flip=1).test(n / items) for n in gains]).T
    for truth in np.linspace(0, 15 / items, 300):
        assert binom.pmf(gains, items, truth)[(low <= truth) & (truth <= high)].sum() >= 0.93


def test_strata_of_different_sizes_cover_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        strata = [(random.binomial(1, 0.5, size) - random.binomial(1, 0.4, size)) / 2 for size in (30, 500)]
        low, high, _ = of_sum([paired(stratum, flip=0.5) for stratum in strata]).test(sum(map(np.mean, strata)))
        covered += low <= 0.1 <= high
    assert 930 <= covered <= 985


def test_among_twenty_equal_steps_one_is_rarely_called_worse_than_the_best():
    random, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        steps = random.binomial(1, random.beta(1, 1, 200), (20, 200)).astype(float)
        differences = steps[steps.mean(axis=1).argmax()] - steps
        alarms += any(paired(row, flip=1).test(row.mean())[2] < alpha_among(20) for row in differences)
    assert alarms <= 0.06 * 300


def test_standard_errors_use_the_normal_distribution():
    assert Uncertainty(0.05).test(0.1) == pytest.approx((0.1 - 0.098, 0.1 + 0.098, 0.0455), abs=1e-5)
