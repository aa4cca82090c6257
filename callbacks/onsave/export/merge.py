"""Merges an adapter into its base model with PEFT's own `merge_and_unload`. The whole model is in memory meanwhile.

PEFT only warns where a merge would not give the model that was trained. Those cases are corrected or refused here.
"""

import re
import shutil
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from onsave.base import compat
from onsave.base.errors import BadInput, OnsaveError
from onsave.base.files import expanded
from onsave.base.logging import logger
from onsave.checkpoints.formats.safetensors import read_weights
from onsave.checkpoints.layout import ADAPTER_CONFIG
from onsave.export.generation_config import allow_saving_generation_config
from onsave.export.model import MAX_SHARD_SIZE, copy_files
from onsave.export.model_files import CONFIG, allowed_files_in, module_files_in, read_config

_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIER = re.compile(r".*\.(score|classifier)(\.out_proj)?\.weight")
# PEFT saves resized embeddings that are in `modules_to_save` under these names too, and never loads them.
_EXTRA_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")  # in a name only until the merge
_SET_FOR_TRAINING = ("id2label", "label2id", "problem_type", "pad_token_id")  # a run's template has these config keys
_GIVE_BASE = "Give --base with the model that the adapter was trained on."

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Base:
    """The model that an adapter is merged into."""

    name: str  # a folder or a Hub id
    commit: str | None  # None for a folder
    config: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name}@{self.commit}" if self.commit else self.name


class _DoesNotFit(BadInput):
    """The adapter's tensors are not those of this class. They may be those of another."""


def find_base(adapter_config: Mapping[str, Any], given: str | None, label: str) -> Base:
    """The base that the adapter names, at its commit, unless another is `given`. `label` names the adapter."""
    name, revision = adapter_config.get("base_model_name_or_path"), adapter_config.get("revision")
    if given and given != name:
        if name and revision and given != f"{name}@{revision}":
            logger.warning(f"{label} was trained on {name}@{revision}, and is merged into {given} as --base says.")
        name, _, revision = (given, "", "") if expanded(given).exists() else given.partition("@")
    if not name:
        raise BadInput(f"{label} does not name its base model. {_GIVE_BASE}")
    if (folder := expanded(name)).is_dir():
        if (folder / ADAPTER_CONFIG).exists() or not (folder / CONFIG).exists():
            raise BadInput(f"{name}, the base of {label}, is not a full model. {_GIVE_BASE}")
        base = Base(str(folder), None, read_config(folder / CONFIG))
    else:
        base = _on_the_hub(name, revision or None, label)
    if base.config.get("quantization_config"):
        raise BadInput(
            f"{name}, the base of {label}, is quantized, and a merge would round the adapter's changes away. "
            "Give --base with the model that it was quantized from."
        )
    if compat.misreads_config(transformers.__version__, writer := base.config.get("transformers_version")):
        raise BadInput(
            f"{name}, the base of {label}, was saved by transformers {writer}, and {transformers.__version__} would "
            "give the merged model 10,000 for rope_theta. Merge in an environment with transformers 5."
        )
    return base


def _on_the_hub(name: str, revision: str | None, label: str) -> Base:
    from huggingface_hub import hf_hub_download

    try:
        config = Path(hf_hub_download(name, CONFIG, revision=revision))
    except Exception as error:
        raise BadInput(
            f"{name}, the base of {label}, is not a folder, and could not be downloaded from the Hub: "
            f"{_first_line(error)}\n{_GIVE_BASE}"
        ) from None
    commit = config.parent.name
    if not (revision and commit.startswith(revision)):
        logger.warning(
            f"{label} does not say which commit of {name} it was trained on, so {commit} is used. "
            f"For another, give --base {name}@COMMIT."
        )
    return Base(name, commit, read_config(config))


def merge_adapter(
    adapter: Path, base: Base, dest: Path, label: str, *, in_float32: bool, template: Path | None
) -> None:
    """Write the full model to `dest`. `adapter` is an exported adapter, and its tokenizer goes with the model."""
    try:
        import peft
    except ImportError:
        raise OnsaveError("--merge-adapter needs PEFT. Install it with: pip install peft") from None
    try:
        with torch.no_grad():
            merged = merged_model(_load(peft, adapter, base, in_float32, template))
    except (OSError, MemoryError):
        raise
    except Exception as error:  # PEFT refuses with many types of error
        logger.debug("the merge failed", exc_info=True)
        raise BadInput(f"{label} cannot be merged into {base}: {_first_line(error)}") from None
    merged.save_pretrained(dest, max_shard_size=MAX_SHARD_SIZE)
    for path in dest.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(dest / CONFIG, path)
    own = allowed_files_in(adapter) | module_files_in(adapter)
    copy_files({name: path for name, path in own.items() if name != ADAPTER_CONFIG}, dest)


# Loading the adapter on its base


def _load(peft: Any, adapter: Path, base: Base, in_float32: bool, template: Path | None) -> Any:
    config = peft.PeftConfig.from_pretrained(str(adapter))
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise BadInput("it learns a prompt, and changes no weights. Export it without --merge-adapter.")
    if getattr(config, "layer_replication", None):
        raise BadInput(
            "it repeats layers, which the model's config cannot describe. Export it without --merge-adapter."
        )
    shapes = {name: tensor.shape for name, tensor in read_weights(adapter).items()}
    trained = read_config(template / CONFIG) if template and (template / CONFIG).exists() else {}
    options = {key: trained[key] for key in _SET_FOR_TRAINING if trained.get(key) is not None}
    labels = next((shape[0] for name, shape in shapes.items() if _CLASSIFIER.fullmatch(name)), None)
    if config.task_type in ("SEQ_CLS", "TOKEN_CLS") and labels and "id2label" not in options:
        options["num_labels"] = labels
    options |= {"revision": base.commit, compat.dtype_key(): torch.float32 if in_float32 else "auto"}
    names = [
        *trained.get("architectures", ()),
        (config.auto_mapping or {}).get("base_model_class"),
        _CLASS_OF_TASK.get(config.task_type),
        *(base.config.get("architectures") or ()),  # a model that also reads images is trained as a CAUSAL_LM too
    ]
    reasons = []
    for name in dict.fromkeys(name for name in names if name and hasattr(transformers, name)):
        try:
            return _attach(peft, _load_base(getattr(transformers, name), base, options, shapes), adapter)
        except (_DoesNotFit, ValueError) as error:
            reasons.append(str(error))
    raise BadInput(reasons[0] if reasons else "transformers has no class for it, and custom code is not run.")


def _load_base(cls: Any, base: Base, options: Mapping[str, Any], shapes: Shapes) -> Any:
    """Load the base model. Values that its files lack become NaN, not random, and the adapter must replace them."""
    model, report = cls.from_pretrained(base.name, output_loading_info=True, trust_remote_code=False, **options)
    parameters = dict(model.named_parameters())
    for name in parameters.keys() & set(report["missing_keys"]):
        parameters[name].fill_(torch.nan)
    if rows := _embedding_rows(model, shapes):
        before = {name: len(parameter) for name, parameter in parameters.items() if parameter.dim()}
        model.resize_token_embeddings(rows, mean_resizing=False)
        for name, parameter in model.named_parameters():
            if name in before:
                parameter[before[name] :] = torch.nan
    return model


def _embedding_rows(model: Any, shapes: Shapes) -> int | None:
    """The size of the adapter's vocabulary, if training has changed it."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        return None
    module = next((name for name, each in model.named_modules() if each is embeddings), "")
    saved = re.compile(rf".*\.{re.escape(module)}(\.token_adapter)?(\.base_layer)?\.weight")
    rows = next((shape[0] for name, shape in shapes.items() if saved.fullmatch(name)), None)
    return rows if rows and rows != len(embeddings.weight) else None


def _attach(peft: Any, model: Any, adapter: Path) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(adapter keys|tie_word_embeddings)")  # both are dealt with here
        wrapped = peft.PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
        result = wrapped.load_adapter(str(adapter), "default", torch_device="cpu")  # only this call reports the names
    if unexpected := [name for name in result.unexpected_keys if not _EXTRA_COPY.search(name)]:
        raise _DoesNotFit(f"the model has no place for its {unexpected[0]}. {_GIVE_BASE}")
    if result.missing_keys:
        raise _DoesNotFit(f"it has no {result.missing_keys[0]}, which the model needs. {_GIVE_BASE}")
    return wrapped


# Merging


def merged_model(wrapped: Any) -> Any:
    """The plain model that computes what this PEFT model does, ready to be saved. Benchmark jobs use it too."""
    model = wrapped.get_base_model()
    tied = _tied_names(model)
    _copy_shared_weights(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        merged = wrapped.merge_and_unload()
    for name, parameter in merged.named_parameters():
        if parameter.isnan().any():
            raise BadInput(
                f"neither the adapter nor its base has all the values of {name}, or training has made some of them NaN."
            )
    parameters = dict(merged.named_parameters(remove_duplicate=False))
    for names in tied:
        _tie_if_equal(merged, {name: parameters[name] for name in names if name in parameters})
    allow_saving_generation_config(merged)
    return merged


def _tied_names(model: Any) -> list[list[str]]:
    """The names of each parameter that has several. The config may call weights tied that are not, as in Flan-T5."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(_WRAPPER.sub("", name))
    return [group for group in names.values() if len(set(group)) > 1]


def _copy_shared_weights(model: Any) -> None:
    """Untie the weights that have an adapter. It changes one layer, but a merge into a tied weight changes both."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    users = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    for layer in (module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)):
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if users[id(parameter)] > 1:
                setattr(layer, name, torch.nn.Parameter(parameter.clone(), requires_grad=False))


def _tie_if_equal(model: Any, group: Mapping[str, Any]) -> None:
    """Tie weights again if they are still equal after the merge. A config can untie only the head and embeddings."""
    if not group:  # the adapter's own
        return
    first, head = next(iter(group.values())), model.get_output_embeddings()
    has_head = any(weight is getattr(head, "weight", None) for weight in group.values())
    is_tied = all(torch.equal(weight, first) for weight in group.values())
    if is_tied:
        for name in group:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, first)
    elif has_head and not model.config.is_encoder_decoder:  # T5 scales its output only while they are tied
        logger.info("the adapter changes the embeddings and the head in different ways, so they are no longer tied.")
    else:
        raise BadInput(f"the adapter changes {', '.join(group)} in different ways, and they cannot be untied.")
    if has_head:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _first_line(error: Exception) -> str:
    """The first line of the error's message, and also the second if the first ends with a colon."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])
