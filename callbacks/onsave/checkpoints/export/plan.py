"""How the tensors of a live model become the tensors that `save_pretrained` writes."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from onsave.base.files import read_json, write_json
from onsave.checkpoints.damage import parsing

TEMPLATE = "onsave-template.json"


@dataclass(frozen=True, kw_only=True)
class Output:
    dtype: str
    shape: list[int]
    sources: list[str]  # the live tensors that it is made from
    start: int | None  # it is a run of its one source's elements from here; None: transformers has to compute it
    float32_under: list[str] = field(default_factory=list)  # the model dtypes in which it stays float32
    optional: bool = False  # frozen embeddings that PEFT adds to an adapter; sharded saves may leave them out


@dataclass(frozen=True, kw_only=True)
class Plan:
    live: dict[str, list[int]]  # the shape of every tensor in the model's state
    outputs: dict[str, Output]
    tied: dict[str, str]  # a live name that is not saved -> the one that is saved in its place
    conversions: list[str] | None  # those of transformers that were used to load the model; None: its defaults
    adapter: bool


def write_plan(folder: Path, plan: Plan | None) -> None:
    write_json(folder / TEMPLATE, {"plan": asdict(plan) if plan else None})


def read_plan(folder: Path) -> Plan | None:
    with parsing(folder / TEMPLATE):
        if (fields := read_json(folder / TEMPLATE)["plan"]) is None:
            return None
        return Plan(**fields | {"outputs": {name: Output(**output) for name, output in fields["outputs"].items()}})
