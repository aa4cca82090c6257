"""Works out what form a checkpoint's tensors are in, and so what is left to do to them."""

import re
from collections.abc import Collection

from onsave.base.errors import BadInput
from onsave.base.logging import logger
from onsave.checkpoints.export.arrange import arrange, is_arranged, refuse_strangers, without_copies
from onsave.checkpoints.export.description import Description
from onsave.checkpoints.export.names import below, left_out, prefix_of, without_wrappers
from onsave.checkpoints.export.plan import Plan
from onsave.checkpoints.export.weight import Weight
from onsave.checkpoints.layout import ADAPTER_PREFIX, Layout

_LIVE_ADAPTER_NAME = re.compile(r"\.(?:modules_to_save\.)?default\b")  # PEFT takes this out when it saves


def in_saved_form(stored: dict[str, Weight], about: Description, layout: Layout) -> dict[str, Weight]:
    """The tensors under the names that `save_pretrained` gives them. `about` gains what had to be found out."""
    stored = without_wrappers(stored)
    if layout is Layout.PLAIN:
        return _from_plain(stored, about)
    if about.plan:
        return _by_plan(stored, about.plan, about)
    unprefixed = below(prefix_of(stored, ()), stored) if layout is Layout.DCP else stored
    if about.adapter or any(name.startswith(ADAPTER_PREFIX) for name in unprefixed):
        return _bare_adapter(unprefixed, about)
    if about.config:
        return _by_config(stored, about) or unprefixed
    if not about.complete:
        raise BadInput(
            "the checkpoint holds shards but no config.json. "
            "Give --base with the folder or Hub id of the model that training started from."
        )
    return unprefixed


def _from_plain(stored: dict[str, Weight], about: Description) -> dict[str, Weight]:
    if not (plan := about.plan):
        if not (about.config or about.adapter or about.complete):
            logger.warning("the checkpoint has no config.json, which from_pretrained needs. Give --base to add one.")
        return stored
    # A state dict that went into the file as it was has live names.
    has_live_names = all(name in stored or name in plan.tied for name in plan.live)
    if has_live_names and not is_arranged(stored, plan):
        return arrange(stored, plan, about.config)
    return without_copies(stored, plan)


def _by_plan(stored: dict[str, Weight], plan: Plan, about: Description) -> dict[str, Weight]:
    if plan.adapter:  # the Trainer stores an adapter as PEFT saves it
        saved = below(prefix_of(stored, plan.outputs), stored)
        if is_arranged(saved, plan):
            return {name: weight for name, weight in saved.items() if name in plan.outputs or name not in plan.live}
    return arrange(_the_model(stored, plan.live), plan, about.config)


def _by_config(stored: dict[str, Weight], about: Description) -> dict[str, Weight] | None:
    from onsave.checkpoints.export.with_transformers import plan_from_config

    if not (found := plan_from_config(about.config, stored)):
        return None
    architecture, about.plan = found
    about.config["architectures"] = [architecture]
    live = _the_model(stored, about.plan.live)
    refuse_strangers(live, about.plan)
    return arrange(live, about.plan, about.config)


def _the_model(stored: dict[str, Weight], known: Collection[str]) -> dict[str, Weight]:
    prefix = prefix_of(stored, known)
    if others := left_out(prefix, stored):
        logger.warning(
            f"only tensors under {prefix!r} are exported. {len(others)} others are not, such as {others[0]}."
        )
    return below(prefix, stored)


def _bare_adapter(stored: dict[str, Weight], about: Description) -> dict[str, Weight]:
    if not about.adapter:
        raise BadInput(
            "the checkpoint holds an adapter but no adapter_config.json, and its scaling cannot be told from weights. "
            'Save the config that was trained with `peft_config.save_pretrained("DIR")`, and give --base DIR.'
        )
    saved = {name: weight for name, weight in stored.items() if not _LIVE_ADAPTER_NAME.search(name)}
    modules = {_LIVE_ADAPTER_NAME.split(name)[0] for name in stored if name not in saved}
    if not all(any(name.startswith(module) for name in saved) for module in modules):
        raise BadInput(
            "the checkpoint holds an adapter among the weights of its base model. "
            "Give --base with the run's _onsave/template folder, which tells them apart."
        )
    return saved
