"""Checks before step 1 that a revision, loaded in the usual way, will be the model that is being trained.

A revision that would load as another model, or could be scored as one, is an error. One that needs the user's own
class, or a part of which the usual loader leaves out, is a warning. This runs on rank 0 and starts no collective.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from onsave.base import compat
from onsave.base.errors import BadInput, OnsaveError, Problem, warn_or_raise
from onsave.base.logging import logger
from onsave.checks.adapter import AdapterCheck
from onsave.export.generation_config import require_loadable_generation_config
from onsave.export.loader import TensorDifferences, compare_with_loader, is_separate, is_tensor_parallel, some_of
from onsave.export.meta_copy import MetaCopier
from onsave.export.model_files import trained_adapter
from onsave.export.tracing import base_of, has_adapter, parameters_behind_logits, trace_mapping

_SCORE_IT_YOURSELF = "Score it with a command or a function that loads it, in place of a harness."


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the check needs to know about the run."""

    uses_harness: bool = False  # lm-eval or lighteval will load the revisions
    saves_own_way: bool = False  # a subclass of the Trainer decides what a checkpoint holds
    arguments: Any = None  # the Trainer's. Those of trl say how the model was loaded
    resumed_template: Path | None = None  # the template of the start that this one resumes


def check_model(model: nn.Module, processing_class: Any, training: Training) -> str | None:
    """Check the model: log warnings, and raise `BadInput` for errors. Returns the Hub commit of an adapter's base."""
    copier, commit = MetaCopier(model), None
    problems: list[Problem] = []
    meta = copier.module(model)
    load_options = getattr(training.arguments, "model_init_kwargs", None) or {}
    require_loadable_generation_config(meta)
    with _same_random_state():
        for part in _parts_that_are_saved(meta, training):
            if has_adapter(part):
                adapter = AdapterCheck(part, copier.originals, processing_class, training.uses_harness)
                earlier_commit = trained_adapter(training.resumed_template).base_commit
                problems += _warn_on_crash(adapter.problems(load_options, earlier_commit))
                commit = adapter.base_commit
            problems += _warn_on_crash(_model_problems(part, training))
    warn_or_raise(problems + list(_problems_of_own_save(meta, training)))
    return commit


def _warn_on_crash(problems: Iterator[Problem]) -> Iterator[Problem]:
    """Yield the problems. If the check itself crashes, yield a warning, because the model may still be right."""
    try:
        yield from problems
    except Exception as error:
        logger.debug("the check of the model failed", exc_info=True)
        yield Problem(f"onsave could not check the model ({error!r}). Try to load the first revision.", warning=True)


@contextmanager
def _same_random_state() -> Iterator[None]:
    """Restore the random state after the block. Building a model can draw random numbers, even on the meta device."""
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(state)


def _is_library_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) or has_adapter(module)


def _trained_models_in(module: nn.Module) -> list[nn.Module]:
    if _is_library_model(module):
        return [module] if any(parameter.requires_grad for parameter in module.parameters()) else []
    return list(dict.fromkeys(model for child in module.children() for model in _trained_models_in(child)))


def _parts_that_are_saved(model: nn.Module, training: Training) -> list[nn.Module]:
    """The models to check. If a custom Trainer saves a wrapper, assume that it saves the inner models as usual."""
    return _trained_models_in(model) if training.saves_own_way and not _is_library_model(model) else [model]


def _problems_of_own_save(model: nn.Module, training: Training) -> Iterator[Problem]:
    if not training.saves_own_way or _is_library_model(model) or _is_sentence_transformer(model):
        return
    inside = {id(parameter) for part in _trained_models_in(model) for parameter in part.parameters()}
    if outside := [name for name, value in model.named_parameters() if value.requires_grad and id(value) not in inside]:
        yield Problem(
            f"this Trainer saves {type(model).__name__} in its own way, and only the usual files of a model are "
            f"published. Check that the first revision holds {some_of(outside)}.",
            warning=True,
        )


def _is_sentence_transformer(model: nn.Module) -> bool:
    return any(cls.__module__.startswith("sentence_transformers.") for cls in type(model).__mro__)


def _model_problems(whole: nn.Module, training: Training) -> Iterator[Problem]:
    """Problems with loading or scoring a revision. An adapter's tensors are compared by `AdapterCheck` instead."""
    model, name = base_of(whole), type(base_of(whole)).__name__
    if _is_sentence_transformer(model):
        yield Problem(
            f"the checkpoints of this run would not hold the modules of the {name}, so no revision would load. "
            "Train it with its own Trainer, and without sharded checkpoints."
        )
        return
    try:
        comparison = _compare(model, compare_tensors=not has_adapter(whole))
    except BadInput as error:
        yield Problem(f"the revisions may not load, because {error}", warning=True)
        return
    except OnsaveError as error:
        yield Problem(str(error))
        return
    if comparison is None:
        if training.uses_harness:
            yield Problem(f"a harness cannot load a {name}: transformers has no class for it. {_SCORE_IT_YOURSELF}")
        elif _trained_models_in(model):
            yield Problem(
                f"transformers has no class for a {name}, so a revision holds its state dict and loads only with "
                "your own code.",
                warning=True,
            )
        return
    yield from _differences(model, comparison, training)
    if training.uses_harness and not comparison.count and not comparison.loader.can_generate():
        yield Problem(
            f"a harness would load this {name} as a language model, with a head that was not trained. "
            + _SCORE_IT_YOURSELF
        )


def _compare(model: nn.Module, compare_tensors: bool) -> TensorDifferences | None:
    config = getattr(model, "config", None)
    if not isinstance(config, PretrainedConfig):
        return None
    if not compare_tensors or getattr(config, "quantization_config", None) or is_tensor_parallel(model):
        found = compare_with_loader(model, {})
        return TensorDifferences(found.loader) if found else None
    try:
        mapping = trace_mapping(model)
    except Exception as error:
        if "shared tensors" not in str(error):
            raise BadInput(f"onsave could not trace how this model is saved ({error!r}).") from None
        raise OnsaveError(
            f"save_pretrained would fail at the first save: {str(error).splitlines()[0]} "
            "List the shared tensors in the model's _tied_weights_keys."
        ) from None
    found = compare_with_loader(
        model, {name: shape for name, shape in mapping.live.items() if name not in mapping.tied}
    )
    if found and found.count:
        # Loading can change the tensors in ways that saving reverses, as fused kernels do.
        saved = {name: output.shape for name, output in mapping.outputs.items()}
        if saved == {name: output.shape for name, output in trace_mapping(found.loader).outputs.items()}:
            return TensorDifferences(found.loader)
        parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)} - parameters
        found.unexpected = [name for name in found.unexpected if name not in buffers and "_extra_state" not in name]
    return found


def _differences(model: nn.Module, found: TensorDifferences, training: Training) -> Iterator[Problem]:
    loader, name, loader_name = found.loader, type(model).__name__, type(found.loader).__name__
    has_own_code = type(model) is not type(loader)
    removed = [] if found.unexpected else [each for each in found.missing if is_separate(each, model, loader)]
    added = [each for each in found.unexpected if is_separate(each, loader, model)]
    if added and has_own_code and training.uses_harness:
        used = parameters_behind_logits(model) or ()
        added = [each for each in added if each not in used]
    faults = {
        "would have random values": [each for each in found.missing if each not in removed],
        "would have another shape": found.resized,
        "would be left out": [each for each in found.unexpected if each not in added],
    }
    loaded = f"a revision of this {name} loads as a {loader_name}" if has_own_code else "when a revision is loaded"
    if detail := ", and ".join(f"{some_of(names)} {fault}" for fault, names in faults.items() if names):
        if not has_own_code:
            yield Problem(
                f"the model is not the one that its config describes: {loaded}, {detail}. Change model.config to "
                "match the model (sizes, number of layers, tie_word_embeddings), or leave its layers as they are."
            )
        else:
            advice = _SCORE_IT_YOURSELF if training.uses_harness else f"Load the revisions with {name}."
            yield Problem(f"{loaded}, in which {detail}. {advice}", warning=not training.uses_harness)
    elif added or (has_own_code and type(model).forward is not type(loader).forward):
        lost = [some_of(added)] if added else []
        lost += [f"{name}.forward"] if type(model).forward is not type(loader).forward else []
        yield Problem(
            f"from_pretrained and the harnesses load a revision as a {loader_name}, without {' or '.join(lost)}. "
            "The revision holds every tensor. If these change the output, load and score it with your own code.",
            warning=True,
        )
    elif removed:
        yield Problem(f"the model has no {some_of(removed)}, which get random values {loaded}.", warning=True)
    if untied := _tied_only_in(loader, model):
        yield Problem(
            f"the config says that {some_of(untied)} is tied to another weight, but it is trained separately. vLLM "
            "would ignore it. Set model.config.tie_word_embeddings = False.",
            warning=True,
        )


def _tied_only_in(loader: PreTrainedModel, model: nn.Module) -> list[str]:
    own = dict(model.named_parameters(remove_duplicate=False))
    ties = compat.tied_parameters(loader).items()
    return [name for name, source in ties if name in own and source in own and own[name] is not own[source]]
