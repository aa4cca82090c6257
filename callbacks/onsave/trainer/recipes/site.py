"""The checks that ask the Hub, the scheduler and the disk."""

from pathlib import Path

from onsave.base.errors import Problems
from onsave.base.files import absolute
from onsave.pipeline.preflight import preflight
from onsave.settings.recipe import DEFAULT_OUTPUT_DIR
from onsave.trainer.recipes.review import Review
from onsave.trainer.recipes.storage import Estimate, estimate_storage, storage_problems


def output_dir_of(review: Review) -> Path:
    return absolute(review.values.output_dir or DEFAULT_OUTPUT_DIR)


def check_site(review: Review) -> Estimate | None:
    """Add what they find to the review."""
    review.add(preflight(review.settings, output_dir_of(review)))
    try:
        estimate = estimate_storage(review.settings, review.values)
    except Problems as error:
        review.add(error.problems)
        return None
    if estimate:
        review.add(storage_problems(estimate, review.settings, output_dir_of(review)))
    return estimate
