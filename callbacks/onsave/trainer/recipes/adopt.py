"""Puts a reviewed recipe into effect in a training process."""

import functools
import os
from typing import Any

from transformers import Trainer, TrainingArguments

from onsave.base.errors import BadInput, Exit
from onsave.base.logging import logger
from onsave.checkpoints import ranks
from onsave.trainer.attach import attach
from onsave.trainer.recipes import older_keys
from onsave.trainer.recipes.inputs import build_arguments
from onsave.trainer.recipes.review import Review
from onsave.trainer.recipes.site import check_site

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


class Adoption:
    """The script's arguments, and the promise that the trainer built from them gets the recipe's callbacks."""

    def __init__(self, review: Review) -> None:
        self.review = review
        self.arguments = _checked_arguments(review)
        self.attached = False
        os.environ.update(review.translation.variables)
        if template := review.translation.chat_template:
            older_keys.use_chat_template(template)
        if mixture := review.translation.mixture:
            older_keys.use_mixture(mixture)
        self._watch_trainers()

    def require_attached(self) -> None:
        if self.review.settings.callbacks and not self.attached:
            raise BadInput(
                f"the callbacks {', '.join(self.review.settings.callbacks)} were never attached: the script built no "
                "Trainer from the arguments that it parsed. Call onsave.attach(trainer, ...) in it."
            )

    def _watch_trainers(self) -> None:
        stock = Trainer.__init__

        @functools.wraps(stock)
        def init(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
            stock(trainer, *args, **kwargs)
            # trl's trainers may copy their arguments. Another folder is another run, such as an evaluation.
            if trainer.args.output_dir == self._argument(TrainingArguments).output_dir:
                self._attach(trainer)

        Trainer.__init__ = init

    def _attach(self, trainer: Trainer) -> None:
        from trl import ModelConfig

        template = self.review.translation.chat_template
        if template and getattr(trainer.processing_class, "chat_template", None) != template:
            raise BadInput("chat_template did not reach this script's tokenizer. Set it there, and remove the key.")
        if self.review.settings.callbacks or self.review.settings.keep:
            keys = self.review.keys | {"callbacks": self.review.settings.callbacks}
            attach(trainer, model_config=self._argument(ModelConfig), **keys)
        self.attached = True

    def _argument(self, kind: type) -> Any:
        return next((argument for argument in self.arguments if isinstance(argument, kind)), None)


def _checked_arguments(review: Review) -> list[Any]:
    # Asked before the process group starts: under ZeRO-3, sizing a model afterwards would be a collective.
    first = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") in ("0", "-1")
    valid = not review.failed
    if first:
        check_site(review)
    arguments = build_arguments(review) if valid else []
    # With a process group, rank 0 speaks for all. Without one, a silent rank might be the first to exit.
    if ranks.is_main():
        review.report()
    if any(ranks.gather(review.failed)):
        raise SystemExit(Exit.BAD_INPUT)
    if ranks.is_main():
        logger.info(f"{review.recipe.name or 'flags'}: callbacks {', '.join(review.settings.callbacks) or 'none'}")
    return arguments
