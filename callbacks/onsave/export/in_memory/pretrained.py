"""Loads a model, or an adapter on its base, as the class that was trained.

`from_pretrained` and PEFT only warn if weights are missing or left over. Here that is an error.
"""

import gc
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from onsave.base.errors import BadInput
from onsave.checkpoints.formats.safetensors import read_weights
from onsave.export.loader import some_of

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
_SET_FOR_TRAINING = ("id2label", "label2id", "problem_type", "pad_token_id")  # a run's template has these config keys

Json = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]


class DoesNotFit(BadInput):
    """The saved tensors are not those of this class. They may be those of another."""


def config_of(model: str, revision: str | None = None) -> dict[str, Any]:
    """The content of config.json, for a folder or a Hub id. None of the model's own code is run."""
    return dict(transformers.PretrainedConfig.get_config_dict(model, revision=revision)[0])


def load_full_model(folder: str, known_unused: Iterable[str] = (), **options: Any) -> Any:
    """`known_unused` are tensors that were found to change no output. `options` are those of `from_pretrained`."""
    config = config_of(folder)
    usual = _CLASS_OF_TASK["SEQ_2_SEQ_LM" if config.get("is_encoder_decoder") else "CAUSAL_LM"]
    cls = _classes([*(config.get("architectures") or ()), usual], config, options)[0]
    model, report = cls.from_pretrained(folder, output_loading_info=True, **{"trust_remote_code": False, **options})
    if missing := sorted(report["missing_keys"]):
        raise DoesNotFit(f"it has no {some_of(missing)}, which {type(model).__name__} needs.")
    if unused := sorted({*report["unexpected_keys"]} - {*known_unused}):
        raise DoesNotFit(f"{type(model).__name__} has no place for its {some_of(unused)}.")
    if resized := sorted(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]):
        raise DoesNotFit(f"its {some_of(resized)} has another shape than {type(model).__name__} needs.")
    return model


def load_on_base(adapter: Path, base: str, trained: Json | None = None, **options: Any) -> Any:
    """The PEFT model, on the first class that its tensors fit. `options` are those of the base's `from_pretrained`.

    `trained` is the config that the base had in training. A published adapter does not have it.
    """
    import peft

    config, trained = peft.PeftConfig.from_pretrained(str(adapter)), trained or {}
    shapes = {name: tensor.shape for name, tensor in read_weights(adapter).items()}
    options = {key: trained[key] for key in _SET_FOR_TRAINING if trained.get(key) is not None} | options
    labels = next((shape[0] for name, shape in shapes.items() if _CLASSIFIER.fullmatch(name)), None)
    if config.task_type in ("SEQ_CLS", "TOKEN_CLS") and labels and "id2label" not in options:
        options["num_labels"] = labels
    base_config = config_of(base, options.get("revision"))
    saved_as = base_config.get("architectures") or ()
    names = [
        *trained.get("architectures", ()),
        (config.auto_mapping or {}).get("base_model_class"),
        # A model that also reads images is trained as a CAUSAL_LM too, and the class of that task has only its text.
        *(name for name in saved_as if config.task_type == "CAUSAL_LM" and name.endswith("ForConditionalGeneration")),
        _CLASS_OF_TASK.get(config.task_type),
        *saved_as,
    ]
    reasons = []
    for cls in _classes(names, base_config, options):
        try:
            return _attach(peft, _load_base(cls, base, options, shapes), adapter)
        except ValueError as error:
            reasons.append(str(error))
        gc.collect()  # the next class needs the memory
    raise DoesNotFit(reasons[0] if reasons else "transformers has no class for it, and custom code is not run.")


def require_all_values(model: Any) -> None:
    """`_load_base` gives NaN to what the base lacks. PEFT keeps, but does not use, a module that it replaces."""
    for name, parameter in model.named_parameters():
        if ".original_module." not in name and not parameter.is_meta and parameter.isnan().any():
            raise BadInput(
                f"neither the adapter nor its base has all the values of {name}, or training has made some of them NaN."
            )


def _classes(names: Iterable[str | None], config: Json, options: Json) -> list[Any]:
    """The classes that have these names. A class in the model's own code is loaded through its auto class."""
    in_own_code = {str(target).rpartition(".")[2]: auto for auto, target in (config.get("auto_map") or {}).items()}
    found: list[Any] = []
    for name in filter(None, names):
        if name in in_own_code and options.get("trust_remote_code"):
            name = in_own_code[name]
        elif name in in_own_code and not hasattr(transformers, name) and not found:
            # For a known model type, an auto class would silently give the class of transformers.
            raise BadInput(f"its class, {name}, is in the model's own code, which only trust_remote_code allows.")
        found.append(getattr(transformers, name, None))
    return list(dict.fromkeys(filter(None, found)))


def _load_base(cls: Any, base: str, options: Json, shapes: Shapes) -> Any:
    """Load the base model. Values that its files lack become NaN, not random, and the adapter must replace them."""
    model, report = cls.from_pretrained(base, output_loading_info=True, **{"trust_remote_code": False, **options})
    if unused := sorted(name for name in report["unexpected_keys"] if not _is_in_other_part(name, model)):
        raise DoesNotFit(f"{type(model).__name__} has no place for the base's {some_of(unused)}.")
    parameters = dict(model.named_parameters())
    for name in parameters.keys() & set(report["missing_keys"]):
        parameters[name].data.fill_(torch.nan)
    if rows := _embedding_rows(model, shapes):
        before = {name: len(parameter) for name, parameter in parameters.items() if parameter.dim()}
        model.resize_token_embeddings(rows, mean_resizing=False)
        for name, parameter in model.named_parameters():
            if name in before and len(parameter) > before[name]:
                parameter.data[before[name] :] = torch.nan
    return model


def _is_in_other_part(name: str, model: Any) -> bool:
    """Whether a tensor is in a whole part that the class does not have, such as another head or a vision tower."""
    part = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return all(getattr(owner, part, None) is None for owner in (model, model.base_model))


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
    unexpected = [name for name in result.unexpected_keys if not _EXTRA_COPY.search(name)]
    if unexpected and not wrapped.active_peft_config.is_prompt_learning:  # a prompt is loaded apart from the rest
        raise DoesNotFit(f"the model has no place for its {unexpected[0]}.")
    if result.missing_keys:
        raise DoesNotFit(f"it has no {result.missing_keys[0]}, which the model needs.")
    return wrapped
