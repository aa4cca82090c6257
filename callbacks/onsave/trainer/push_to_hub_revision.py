"""push_to_hub_revision: each checkpoint becomes a revision, and each revision gets its benchmarks."""

from typing import Any

from onsave.settings.run import PUSH
from onsave.trainer.callback import RunCallback
from onsave.trainer.internals import core


class PushToHubRevisionCallback(RunCallback):
    """Turns publishing on for its trainer.

    `**keys` are the recipe's keys, with those of the `onsave:` block beside them. What is not given is read from the
    training arguments.
    """

    name = PUSH

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._binding is None:  # it came through `add_callback`, which fires no event
            self.join(core.calling_trainer())
            self.binding.on_train_begin(args, state, control)
