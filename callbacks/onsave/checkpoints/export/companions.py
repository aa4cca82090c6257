"""The allow-list of files that go with the weights: configs, tokenizer, processor and custom code."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import translate
from pathlib import Path
from typing import Any

from onsave.checkpoints.damage import parsing
from onsave.checkpoints.layout import ADAPTER_CONFIG

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
CONFIGS = (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG)

_PROCESSING = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "*preprocessor_config.json",
    "audio_tokenizer_config.json",
    # What tokenizers call their vocabularies.
    "tokenizer.model*",
    "*piece*.model",
    "*spm*.model",
    "tiktoken.model",
    "*.tiktoken",
    "*.spm",
    "*vocab*.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "emoji.json",
    "normalizer.json",
    "tekken.json",
    "prophetnet.tokenizer",
)
_TEMPLATES = "additional_chat_templates"
_SECOND_PROCESSORS = ("_tokenizer", "_processor", "_feature_extractor")  # how the names of their folders end
_DEEPSPEED_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")  # it leaves them in every checkpoint

_TOP_LEVEL = (*CONFIGS, *_PROCESSING, "*.py")
PATTERNS = [
    *_TOP_LEVEL,
    f"{_TEMPLATES}/*.jinja",
    *(f"*{end}/{name}" for end in _SECOND_PROCESSORS for name in _PROCESSING),
]
_ALLOWED = re.compile("|".join(map(translate, _TOP_LEVEL)))


def companions_in(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name == _TEMPLATES:
                found |= {f"{_TEMPLATES}/{path.name}": path for path in Path(entry).glob("*.jinja")}
            elif entry.is_dir() and entry.name.endswith(_SECOND_PROCESSORS):
                found |= {f"{entry.name}/{name}": path for name, path in companions_in(Path(entry)).items()}
            elif _ALLOWED.match(entry.name) and entry.name not in _DEEPSPEED_SCRIPTS and entry.is_file():
                found[entry.name] = Path(entry)
    return found


def is_processing(name: str) -> bool:
    """Whether a companion belongs to the tokenizer or the processor."""
    return name not in CONFIGS and not name.endswith(".py")


def read_object(path: Path) -> dict[str, Any]:
    with parsing(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        return content


def without_stray_code(files: Mapping[str, Path], config: dict[str, Any]) -> dict[str, Path]:
    """Keep only the Python files that loading would import: a training script may lie beside them."""
    settings = [read_object(path) for name, path in files.items() if name.endswith("_config.json")]
    wanted, needed = list(_modules_named_in([config, *settings])), set()
    while wanted:
        name = f"{wanted.pop()}.py"
        if name in files and name not in needed:
            needed.add(name)
            wanted += _imported_by(files[name])
    return {name: path for name, path in files.items() if not name.endswith(".py") or name in needed}


def _modules_named_in(value: Any, in_auto_map: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _modules_named_in(item, in_auto_map or key == "auto_map")
    elif isinstance(value, list):
        for item in value:
            yield from _modules_named_in(item, in_auto_map)
    elif in_auto_map and isinstance(value, str):
        yield value.rpartition("--")[2].partition(".")[0]  # [repo--]module.Class


def _imported_by(path: Path) -> list[str]:
    """Its sibling modules, in `from .a import x` and in `from . import a, b`."""
    code = path.read_text(encoding="utf-8", errors="replace")
    return re.findall(r"\w+", " ".join(re.findall(r"^\s*from\s+\.(\w+|\s+import\s.*)", code, re.MULTILINE)))
