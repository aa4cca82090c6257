"""The `dataset_mixture` block of open-r1's and alignment-handbook's recipes."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt

from onsave.settings.types import Many, Section


def _rows_or_share(size: float) -> float:
    if size >= 1 and size % 1:
        raise ValueError("must be a share below 1, or a whole number of rows.")
    return int(size) if size >= 1 else size


class Ingredient(Section):
    id: str
    config: str | None = None
    split: str = "train"
    columns: Many[str] | None = None
    weight: Annotated[float, Field(ge=0, le=1)] = 1.0  # the share of this data set that is used


class Mixture(Section):
    datasets: Annotated[Many[Ingredient], Field(min_length=1)]
    seed: NonNegativeInt = 0
    test_split_size: Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(_rows_or_share)] | None = None
