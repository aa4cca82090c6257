"""Keys of recipes written for earlier versions of trl, or for open-r1's own scripts.

Each key is translated, ignored with a warning, or rejected. A key that changes training is never dropped silently.
"""

import json
import math
import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, Field, NonNegativeInt, ValidationError

from onsave.base.errors import Problem
from onsave.base.files import expanded
from onsave.settings.parse import validation_problems
from onsave.settings.scalars import as_text, parse_bool, parse_number
from onsave.settings.types import Many, Section
from onsave.trl import internals

RENAMED = {
    "torch_dtype": "dtype",
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "dataset_config_name": "dataset_config",
    "preprocessing_num_workers": "dataset_num_proc",
    "use_liger": "use_liger_kernel",
    "no_cuda": "use_cpu",
}
VARIABLES = {"wandb_entity": "WANDB_ENTITY", "wandb_project": "WANDB_PROJECT", "wandb_run_group": "WANDB_RUN_GROUP"}
IGNORED = {
    "overwrite_output_dir": "It neither empties the folder nor turns resuming off.",
    "vllm_device": "Choose where vLLM runs with vllm_mode: colocate or server.",
    "logging_dir": "Set TENSORBOARD_LOGGING_DIR under env instead.",
    "save_safetensors": "Weights are always saved as safetensors.",
}
_REWARD_OPTIONS = (
    *("code_language", "code_provider", "code_eval_test_batch_size", "code_eval_scoring_mode", "ioi_provider"),
    *("parallel_code_exec_per_proc", "e2b_router_url", "morph_router_url", "max_completion_len", "soft_punish_cache"),
    *("cosine_min_value_wrong", "cosine_max_value_wrong", "cosine_min_value_correct", "cosine_max_value_correct"),
    *("cosine_max_len", "repetition_n_grams", "repetition_max_penalty"),
)
REJECTED = {
    "max_prompt_length": "Prompts are no longer cut. Shorten or filter them in the data set, then remove this key.",
    "dataset_splits": "Write each split under datasets, as in datasets: [{path: NAME, split: train_sft}].",
    "dataset_configs": "Write each configuration under datasets, as in datasets: [{path: NAME, name: CONFIG}].",
    **dict.fromkeys(
        _REWARD_OPTIONS,
        "It belongs to open-r1's reward functions. Train with open-r1's script, or name a function of your own "
        "under reward_funcs, as module.function, and remove this key.",
    ),
}


def _rows_or_fraction(size: float) -> float:
    if size >= 1 and size % 1:
        raise ValueError("must be a fraction below 1, or a whole number of rows.")
    return int(size) if size >= 1 else size


class MixtureDataset(Section):
    id: str
    config: str | None = None
    split: str = "train"
    columns: Many[str] | None = None
    weight: Annotated[float, Field(ge=0, le=1)] = 1.0  # the fraction of this data set that is used


class Mixture(Section):
    """The `dataset_mixture` block of open-r1's and alignment-handbook's recipes."""

    datasets: Annotated[Many[MixtureDataset], Field(min_length=1)]
    seed: NonNegativeInt = 0
    test_split_size: Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(_rows_or_fraction)] | None = None


@dataclass
class Translation:
    keys: dict[str, Any]  # the recipe's keys, with the older ones replaced by the current ones
    origins: dict[str, str] = field(default_factory=dict)  # current key -> the older key that it came from
    notices: list[Problem] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # trl has no key for these, so onsave applies them itself:
    variables: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    mixture: Mixture | None = None

    def notice(self, key: str, meaning: str) -> None:
        self.notices.append(Problem(f"{key} {meaning}.", (key,)))

    def ignore(self, key: str, advice: str) -> None:
        self.problems.append(Problem(f"{key} is no longer read, and the run is the same. {advice}", (key,), True))

    def reject(self, key: str, message: str) -> None:
        self.problems.append(Problem(f"{key}: {message}", (key,)))

    def rename(self, old: str, new: str, value: Any) -> None:
        if self.keys.get(new) not in (None, value):
            self.reject(old, f"{new} is its new name, and is given another value. Remove {old}.")
        else:
            self.keys[new], self.origins[new] = value, old
            self.notice(old, f"is read as {new}")


def translate(keys: Mapping[str, Any], declared: Container[str]) -> Translation:
    """Replace the older keys. Those in `declared`, which the training script reads itself, are not changed."""
    older = {key: value for key, value in keys.items() if key in OLDER_KEYS and key not in declared}
    result = Translation({key: value for key, value in keys.items() if key not in older})
    for key, value in older.items():
        if key in RENAMED and RENAMED[key] not in declared:
            result.reject(key, f"its new name is {RENAMED[key]}, which this command does not have. Remove it.")
        elif key in RENAMED:
            result.rename(key, RENAMED[key], value)
        elif key in IGNORED or value is None:
            result.ignore(key, IGNORED.get(key, "Remove it."))
        elif key in REJECTED:
            result.reject(key, f"trl has no such key, and leaving it out would change training. {REJECTED[key]}")
        elif key not in _BLOCK_KEYS and not isinstance(value, str):
            result.reject(key, "must be one value. Put text that begins with { or [ in quotes.")
        elif key in VARIABLES:
            result.variables[VARIABLES[key]] = str(value)
            result.notice(key, f"sets {VARIABLES[key]}")
        else:
            _CONVERTERS[key](result, as_text(value))
    if keys.get("system_prompt") and "system_prompt" not in declared and "num_generations" in declared:
        _report_system_prompt(result, meant_for_training=bool(older) or not keys.get("benchmarks"))
    return result


def _warmup_ratio(result: Translation, text: str) -> None:
    ratio = parse_number(text)
    if ratio is None or not 0 <= ratio <= 1:
        result.reject("warmup_ratio", f'must be a number from 0 to 1, not "{text[:60]}".')
    elif parse_number(result.keys.get("warmup_steps")):
        result.ignore("warmup_ratio", "warmup_steps always overrode it. Keep one.")
    else:
        result.keys.pop("warmup_steps", None)
        # warmup_steps: 1 would be one step, not all of them.
        result.rename("warmup_ratio", "warmup_steps", repr(min(float(ratio), math.nextafter(1, 0))))


def _chat_template(result: Translation, template: str) -> None:
    if result.keys.get("chat_template_path"):
        result.reject("chat_template", "chat_template_path is given too. Keep one.")
    else:
        result.chat_template = template
        result.notice("chat_template", "is set on the tokenizer")


def _dataset_mixture(result: Translation, block: Any) -> None:
    if conflicts := [key for key in ("dataset_name", "datasets", "test_split_size") if result.keys.get(key)]:
        result.reject("dataset_mixture", f"{conflicts[0]} is given too. Keep one.")
        return
    try:
        result.mixture = Mixture.model_validate(block)
    except ValidationError as error:
        for problem in validation_problems(error, Mixture):
            result.problems.append(Problem(f"dataset_mixture: {problem.message}", ("dataset_mixture", *problem.key)))
        return
    result.keys["datasets"] = [{"path": dataset.id} for dataset in result.mixture.datasets]
    result.origins["datasets"] = "dataset_mixture"
    result.notice("dataset_mixture", "is loaded as open-r1 loads it: a weight is the share of its own data set")


def _dataset_mixer(result: Translation, shares: Any) -> None:
    entries = shares.items() if isinstance(shares, dict) else [("NAME", "1.0")]
    datasets = [{"path": name, "split": f"train[:{100 * (parse_number(share) or 1):.0f}%]"} for name, share in entries]
    result.reject("dataset_mixer", f"trl has no such key. With your own splits, write datasets: {json.dumps(datasets)}")


def _dataset_prompt_column(result: Translation, column: str) -> None:
    if column == "prompt":
        result.ignore("dataset_prompt_column", "Remove it.")
    else:
        advice = f'Rename the column "{column}" in the data set and remove this key, or train with open-r1\'s script.'
        result.reject("dataset_prompt_column", f'trl reads the column "prompt" only. {advice}')


def _group_by_length(result: Translation, switch: str) -> None:
    if parse_bool(switch) is False:
        result.ignore("group_by_length", "Remove it.")
    else:
        result.rename("group_by_length", "train_sampling_strategy", "group_by_length")


def _report_system_prompt(result: Translation, meant_for_training: bool) -> None:
    message = (
        "system_prompt goes to benchmarks only, but open-r1's GRPO script also put it before each training "
        "prompt. To train with it, put it in the data set. To keep it for benchmarks, move it into the onsave block."
    )
    result.problems.append(Problem(message, ("system_prompt",), warning=not meant_for_training))


_BLOCK_KEYS = ("dataset_mixture", "dataset_mixer")
_CONVERTERS: dict[str, Callable[[Translation, Any], None]] = {
    "warmup_ratio": _warmup_ratio,
    "chat_template": _chat_template,
    "dataset_mixture": _dataset_mixture,
    "dataset_mixer": _dataset_mixer,
    "dataset_prompt_column": _dataset_prompt_column,
    "group_by_length": _group_by_length,
}
OLDER_KEYS = frozenset({*RENAMED, *VARIABLES, *IGNORED, *REJECTED, *_CONVERTERS})


def use_chat_template(template: str) -> None:
    """Set the template on the next tokenizer or processor that is loaded.

    A callback would be too late: trl's trainers load the tokenizer and format the data in their constructors.
    """
    from transformers import AutoProcessor, AutoTokenizer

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
    """Make trl's `get_dataset` return the mixture. The original takes no seed and gives weights another meaning."""
    stock = internals.stock_get_dataset()
    for module in list(sys.modules.values()):  # a script may have imported it by name already
        if getattr(module, "__dict__", {}).get("get_dataset") is stock:
            vars(module)["get_dataset"] = lambda arguments: load_mixture(mixture)


def load_mixture(mixture: Mixture) -> Any:
    """The same rows that open-r1 trains on, in the same order."""
    import datasets

    parts = [_load_dataset(dataset, mixture.seed) for dataset in mixture.datasets]
    rows = datasets.concatenate_datasets(parts).shuffle(seed=mixture.seed)
    if mixture.test_split_size:
        return rows.train_test_split(test_size=mixture.test_split_size, seed=mixture.seed)
    return datasets.DatasetDict(train=rows)


def _load_dataset(dataset: MixtureDataset, seed: int) -> Any:
    import datasets

    rows = datasets.load_dataset(str(expanded(dataset.id)), dataset.config, split=dataset.split)
    if dataset.columns:
        rows = rows.select_columns(dataset.columns)
    return rows.shuffle(seed=seed).select(range(int(len(rows) * dataset.weight)))
