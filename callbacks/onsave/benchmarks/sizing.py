"""How many GPUs a model needs, and how it is laid out on those it gets."""

from dataclasses import dataclass

from onsave.base.errors import OnsaveError
from onsave.benchmarks.revision import Revision
from onsave.settings.jobs import ClusterSettings

_ASSUMED_MEMORY = 40 * 10**9  # Slurm does not report the memory of GPUs
_COMFORTABLE = 0.6  # of a GPU's memory, for weights; the rest holds activations and the key-value cache
_TIGHT = 0.9


@dataclass(frozen=True)
class Layout:
    split: int = 1  # GPUs that one copy of the model is spread over
    copies: int = 1

    @property
    def gpus(self) -> int:
        return self.split * self.copies


def lay_out(revision: Revision, gpus: int, gpu_memory: int | None) -> Layout:
    """Split the model as little as its size allows, and fill the other GPUs with copies."""
    splits = [split for split in range(1, gpus + 1) if _divides_heads(revision, split)]
    room = _COMFORTABLE * (gpu_memory or _ASSUMED_MEMORY)
    split = next((split for split in splits if revision.weight_bytes / split <= room), splits[-1])
    return Layout(split, gpus // split)


def size_for(revision: Revision, hardware: ClusterSettings) -> Layout:
    """The layout on one whole node. A model is refused only if the GPUs' memory is known to be too small."""
    gpus = hardware.gpus_per_node or 1
    layout = lay_out(revision, gpus, hardware.gpu_memory)
    if hardware.gpu_memory and revision.weight_bytes / layout.split > _TIGHT * hardware.gpu_memory:
        raise OnsaveError(
            f"{revision.weight_bytes / 1e9:.0f} GB of weights do not fit on {layout.split} GPUs of "
            f"{hardware.gpu_memory / 1e9:.0f} GB, the most of a node's {gpus} that divide the attention heads. "
            "Publish a smaller dtype, or give the benchmark its resources: {gpus: N}."
        )
    return layout


def _divides_heads(revision: Revision, split: int) -> bool:
    heads, shared = revision.attention_heads or split, revision.key_value_heads or split
    # Key-value heads are either dealt out evenly or repeated evenly.
    return heads % split == 0 and (shared % split == 0 or split % shared == 0)
