"""The mapping from a model's tensors in memory to those that `save_pretrained` writes, and the file that stores it.

A tensor's *live* name is its key in the model's `state_dict()`, which is what sharded training stores. Its *saved* name
is the one in the files of `save_pretrained`, which renames some tensors, splits fused experts and drops tied weights.
A `TensorMapping` records how the saved tensors are made from the live ones.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from onsave.base import versions
from onsave.base.files import read_json, write_json
from onsave.checkpoints.formats.errors import parsing
from onsave.export.model_files import TEMPLATE_FILE, ModelFindings, TrainedAdapter


@dataclass(frozen=True, kw_only=True)
class SavedTensor:
    dtype: str
    shape: list[int]
    sources: list[str]  # the live tensors that it is made from
    start: int | None  # its first element, if it is a contiguous part of one source; else transformers computes it
    float32_under: list[str] = field(default_factory=list)  # the model dtypes in which it stays float32
    optional: bool = False  # frozen embeddings that PEFT adds to an adapter; a sharded checkpoint may omit them


@dataclass(frozen=True, kw_only=True)
class TensorMapping:
    """The field names here and in `SavedTensor` are the keys of onsave-template.json."""

    live: dict[str, list[int]]  # the shape of every tensor in the model's state dict
    outputs: dict[str, SavedTensor]  # by saved name
    tied: dict[str, str]  # a live name that is not saved -> the live name of the tensor that it is tied to
    conversions: list[str] | None  # the weight conversions that transformers used on loading; None for its defaults
    adapter: bool


def write_mapping(folder: Path, mapping: TensorMapping | None, adapter: str | None, findings: ModelFindings) -> None:
    write_json(
        folder / TEMPLATE_FILE,
        {
            "plan": asdict(mapping) if mapping else None,
            "adapter": asdict(TrainedAdapter(adapter, findings.base_commit)),
            **{name: value for name, value in asdict(findings).items() if name != "base_commit"},
        },
        versions.TEMPLATE,
    )


def read_mapping(folder: Path) -> TensorMapping | None:
    with parsing(folder / TEMPLATE_FILE):
        if (fields := read_json(folder / TEMPLATE_FILE, versions.TEMPLATE)["plan"]) is None:
            return None
        return TensorMapping(
            **fields | {"outputs": {name: SavedTensor(**output) for name, output in fields["outputs"].items()}}
        )
