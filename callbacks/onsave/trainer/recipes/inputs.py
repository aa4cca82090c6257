"""Checks what a recipe trains on, and builds the script's arguments with trl's own validation."""

import glob
import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from onsave.base.errors import KeyPath, Problem
from onsave.trainer.internals import trl_cli
from onsave.trainer.recipes.review import Review

_FILE_KEYS = ("chat_template_path", "deepspeed", "fsdp_config", "accelerator_config")
_FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")
_WITHOUT_A_GPU = {"use_cpu": True, "tf32": None, "deepspeed": None, "ddp_backend": None}


def input_problems(review: Review) -> list[Problem]:
    """For trl's own scripts. Others decide for themselves what they need."""
    values = review.values
    problems = [*_missing_files(values), *_unknown_rewards(review)]
    wrong = {problem.key[0] for problem in review.problems if problem.key and not problem.warning}
    if not values.model_name_or_path and "model_name_or_path" not in wrong:
        problems.append(Problem("no model is named. Add model_name_or_path.", ("model_name_or_path",)))
    if not (values.dataset_name or values.datasets or any(str(key).startswith("dataset") for key in wrong)):
        problems.append(Problem("no data set is named. Add dataset_name or datasets.", ("dataset_name",)))
    return problems


def build_arguments(review: Review, *, trial: bool = False, world_size: int | None = None) -> list[Any]:
    """The script's dataclasses. What they refuse goes to the review.

    A `trial` touches no GPU, and supposes `world_size` ranks.
    """
    built = []
    for kind in review.parser.dataclass_types:
        fields = trl_cli.fields_of(kind, review.values)
        try:
            if trial and issubclass(kind, TrainingArguments):
                built.append(_on_trial(kind, fields, world_size or 1))
            else:
                built.append(kind(**fields))
        except Exception as error:  # validation of a wrong value may raise anything
            may_pass = trial and not world_size and "divisible" in str(error)
            hint = " That is with one process." if may_pass else ""
            review.add([Problem(f"{str(error).rstrip('.')}.{hint}", _key_in(str(error), review), may_pass)])
    return built


def _on_trial(kind: Any, fields: dict[str, Any], world_size: int) -> Any:
    supposed = type(kind.__name__, (kind,), {"world_size": world_size})
    with warnings.catch_warnings(action="ignore"):
        return supposed(**fields | _WITHOUT_A_GPU)


def _key_in(message: str, review: Review) -> tuple[str, ...]:
    return tuple(word for word in re.findall(r"\w+", message) if word in review.translation.keys)[:1]


def _missing_files(values: Namespace) -> list[Problem]:
    named: list[tuple[KeyPath, Any]] = [((key,), getattr(values, key, None)) for key in _FILE_KEYS]
    paths = [(key, path) for key, path in named if isinstance(path, str) and re.search(r"\.(json|jinja|j2)$", path)]
    for index, entry in enumerate(values.datasets or []):
        if isinstance(entry, dict) and entry.get("path") in _FILE_FORMATS and not entry.get("data_dir"):
            files = entry.get("data_files")
            listed = files if isinstance(files, list) else [files]
            paths += [(("datasets", index), path) for path in listed if isinstance(path, str) and "://" not in path]
    return [
        Problem(f"{key[0]}: there is no file {path}. Relative paths start from {Path.cwd()}.", key)
        for key, path in paths
        if not glob.glob(glob.escape(path)) and not glob.glob(path, recursive=True)  # noqa: PTH207
    ]


def _unknown_rewards(review: Review) -> list[Problem]:
    if not (option := review.options.get("reward_funcs")):
        return []
    built_in = re.findall(r"`(\w+)`", option.help)  # the script lists them nowhere else
    remedy = f"trl has {', '.join(built_in)}; name any other as module.function, or train with open-r1's script."
    return [
        Problem(f'reward_funcs: unknown function "{name}". {remedy}', ("reward_funcs", index))
        for index, name in enumerate(review.values.reward_funcs or [])
        if "." not in name and name not in built_in
    ]
