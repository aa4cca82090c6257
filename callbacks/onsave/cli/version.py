"""`onsave --version`. The versions are read from the packages' metadata, so torch is not imported."""

import platform
from importlib.metadata import distributions
from typing import Annotated

import typer

# Those that decide how a run behaves. A bug report needs them.
_LIBRARIES = (
    *("torch", "transformers", "accelerate", "huggingface_hub", "hf_xet", "safetensors", "peft", "trl", "deepspeed"),
    *("axolotl", "ms-swift", "llamafactory", "unsloth", "lm-eval", "lighteval", "vllm", "ray"),
)


def _print_versions(is_asked: bool) -> None:
    if not is_asked:
        return
    for name in ("onsave", *_LIBRARIES):
        if installed := next(iter(distributions(name=name)), None):
            print(name, installed.version)
    print("python", platform.python_version())
    raise typer.Exit


VersionOption = Annotated[
    bool,
    typer.Option(
        "--version",
        callback=_print_versions,
        is_eager=True,
        help="Print the versions of onsave and of the libraries that it works with.",
    ),
]
