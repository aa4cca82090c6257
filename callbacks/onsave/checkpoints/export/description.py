"""All that a model folder holds besides weights, gathered from the checkpoint and from the base."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onsave.base.errors import BadInput
from onsave.base.files import expanded, files_in
from onsave.checkpoints.export import companions
from onsave.checkpoints.export.companions import CONFIG, is_processing, read_object
from onsave.checkpoints.export.plan import TEMPLATE, Plan, read_plan
from onsave.checkpoints.layout import ADAPTER_CONFIG

_NAME_THE_CLASS = ("architectures", "auto_map")


@dataclass
class Description:
    files: dict[str, Path]  # all but the config
    config: dict[str, Any]  # empty for an adapter, and for a module that has none
    plan: Plan | None
    complete: bool  # what is not here, the model never had

    @property
    def adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files


def describe(own: dict[str, Path], base: str | Path | None) -> Description:
    """The checkpoint's own files count first, and the base supplies what they lack."""
    folder = None if base is None else _base_folder(base)
    template = folder if folder and (folder / TEMPLATE).exists() else None
    if template:
        given = {name: path for name, path in files_in(template).items() if name != TEMPLATE}
    else:
        given = _lacking(own, companions.companions_in(folder)) if folder else {}
    files = given | own
    if template and ADAPTER_CONFIG in given:  # a live one says that it is training, and may not name its base
        files[ADAPTER_CONFIG] = given[ADAPTER_CONFIG]
    path = files.pop(CONFIG, None)
    config = read_object(path) if path and ADAPTER_CONFIG not in files else {}
    if config and template and CONFIG in given:  # saved under FSDP2, they name the class that it made up
        config |= {key: value for key, value in read_object(given[CONFIG]).items() if key in _NAME_THE_CLASS}
    if isinstance(config.get("architectures"), list):
        config["architectures"] = [str(name).removeprefix("FSDP") for name in config["architectures"]]
    plan = read_plan(template) if template else None
    return Description(companions.without_stray_code(files, config), config, plan, template is not None)


def for_inference(config: dict[str, Any], dtype: str | None = None) -> dict[str, Any]:
    """The config, and those inside it, with the cache on that training turned off and with the published dtype."""
    changes = {"use_cache": True} | ({"dtype": dtype, "torch_dtype": dtype} if dtype else {})
    return {
        key: for_inference(value, dtype) if _is_sub_config(value) else changes.get(key, value)
        for key, value in config.items()
    }


def _is_sub_config(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _lacking(own: dict[str, Path], given: dict[str, Path]) -> dict[str, Path]:
    """Halves of two tokenizers would make a third, so the base's is taken whole or not at all."""
    has_tokenizer = "tokenizer_config.json" in own
    return {
        name: path
        for name, path in given.items()
        if not (has_tokenizer and is_processing(name) and "processor" not in name)
        and not (name == ADAPTER_CONFIG and CONFIG in own)
    }


def _base_folder(base: str | Path) -> Path:
    path = expanded(base)
    if path.name == CONFIG and path.is_file():
        return path.parent
    if path.is_dir():
        return path
    if isinstance(base, Path) or path.exists() or base.startswith(("/", ".", "~")):
        raise BadInput(f"the base {base} is not a folder. Give a model folder, a template folder or a Hub id.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(base, allow_patterns=companions.PATTERNS))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"the base {base} is not a folder, and the Hub did not give it: {reason}") from None
