"""Applies a plan: from the tensors as they were stored to the tensors that `save_pretrained` writes."""

from collections.abc import Mapping
from typing import Any

from onsave.base.errors import BadInput
from onsave.base.logging import logger
from onsave.checkpoints.export.plan import Plan
from onsave.checkpoints.export.weight import Weight, in_memory

_REMEDY = "Give --base with the config of the model that was trained."


def is_arranged(stored: Mapping[str, Weight], plan: Plan) -> bool:
    """Whether the tensors have their saved names and shapes already."""
    return all(
        list(stored[name].shape) == output.shape if name in stored else output.optional
        for name, output in plan.outputs.items()
    )


def without_copies(weights: Mapping[str, Weight], plan: Plan) -> dict[str, Weight]:
    """Of tensors under their saved names, drop the second copy of tied ones, which sharded training stores twice."""
    shared = [[name] for name in plan.tied.values()]
    originals = [weights[name] for name, output in plan.outputs.items() if output.sources in shared and name in weights]
    return {
        name: weight
        for name, weight in weights.items()
        if name in plan.outputs or not any(_alike(weight, original) for original in originals)
    }


def arrange(stored: Mapping[str, Weight], plan: Plan, config: dict[str, Any]) -> dict[str, Weight]:
    """`stored` has live names. Tensors that the plan does not know keep theirs, except beside an adapter."""
    live = {name: stored[alias] for alias, name in plan.tied.items() if alias in stored} | dict(stored)
    outputs = {name: output for name, output in plan.outputs.items() if _can_make(name, live, plan)}
    made = {
        name: live[output.sources[0]].part(output.start, tuple(output.shape))
        for name, output in outputs.items()
        if output.start is not None
    }
    if computed := [name for name in outputs if name not in made]:
        from onsave.checkpoints.export import with_transformers

        made |= with_transformers.converted(plan, computed, live, config)
    others = {name: weight for name, weight in stored.items() if name not in plan.live or name in plan.tied}
    return without_copies({name: made[name] for name in outputs} | ({} if plan.adapter else others), plan)


def refuse_strangers(stored: Mapping[str, Weight], plan: Plan) -> None:
    """A model with fewer layers than were trained would load, and silently be another model."""
    if strangers := sorted(set(stored) - set(plan.live)):
        raise BadInput(f"the config's model has no {strangers[0]}, which the checkpoint holds. {_REMEDY}")


def _can_make(name: str, live: Mapping[str, Weight], plan: Plan) -> bool:
    for source in plan.outputs[name].sources:
        if source not in live and plan.outputs[name].optional:
            logger.warning(f"the checkpoint has no {source}, so the adapter is exported without these embeddings.")
            return False
        if source not in live:
            raise BadInput(f"the checkpoint has no {source}, which the config's model needs. {_REMEDY}")
        if (shape := list(live[source].shape)) != plan.live[source]:
            raise BadInput(f"{source} is {shape} in the checkpoint, and {plan.live[source]} by the config. {_REMEDY}")
    return True


def _alike(one: Weight, other: Weight) -> bool:
    """Weights that were trained apart, whatever the config says, differ in their first block already."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    first, second = (bytes(next(in_memory(weight.pieces()), b"")) for weight in (one, other))
    return first.startswith(second) or second.startswith(first)
