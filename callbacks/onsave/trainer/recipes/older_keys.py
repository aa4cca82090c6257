"""Carries out the older keys that no key of today's trl expresses."""

import sys
from collections.abc import Callable
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from onsave.base.files import expanded
from onsave.settings.mixture import Ingredient, Mixture
from onsave.trainer.internals import trl_cli


def use_chat_template(template: str) -> None:
    """Set the template on the next tokenizer or processor that is loaded.

    trl's trainers load their own, each with its own options, and format the data before any callback sees it.
    """
    stock = {kind: vars(kind)["from_pretrained"] for kind in (AutoTokenizer, AutoProcessor)}

    def with_template(load: Callable[..., Any]) -> Any:
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            for kind, method in stock.items():
                kind.from_pretrained = method
            loaded = load(*args, **kwargs)
            loaded.chat_template = getattr(loaded, "tokenizer", loaded).chat_template = template
            return loaded

        return staticmethod(from_pretrained)

    for kind in stock:
        kind.from_pretrained = with_template(kind.from_pretrained)


def use_mixture(mixture: Mixture) -> None:
    """Make trl's `get_dataset` return the mixture. Its own takes no seed, and reads shares in another way."""
    stock = trl_cli.stock_get_dataset()
    for module in list(sys.modules.values()):  # a script may have imported it by name already
        if getattr(module, "__dict__", {}).get("get_dataset") is stock:
            vars(module)["get_dataset"] = lambda arguments: load_mixture(mixture)


def load_mixture(mixture: Mixture) -> Any:
    """The rows that open-r1 trains on, in its order."""
    import datasets

    parts = [_load(ingredient, mixture.seed) for ingredient in mixture.datasets]
    rows = datasets.concatenate_datasets(parts).shuffle(seed=mixture.seed)
    if mixture.test_split_size:
        return rows.train_test_split(test_size=mixture.test_split_size, seed=mixture.seed)
    return datasets.DatasetDict(train=rows)


def _load(ingredient: Ingredient, seed: int) -> Any:
    import datasets

    rows = datasets.load_dataset(str(expanded(ingredient.id)), ingredient.config, split=ingredient.split)
    if ingredient.columns:
        rows = rows.select_columns(ingredient.columns)
    return rows.shuffle(seed=seed).select(range(int(len(rows) * ingredient.weight)))
