"""onsave: every checkpoint becomes a verified revision, and every revision gets its benchmark scores.

The names below are the public interface. Everything in a submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onsave.base.errors import OnsaveError as OnsaveError
    from onsave.benchmarks.catalogue import register_benchmark as register_benchmark
    from onsave.benchmarks.function import Benchmark as Benchmark
    from onsave.jobs.ray.resources import RayResourceManager as RayResourceManager
    from onsave.launching.launch import launch as launch
    from onsave.run.manager import CheckpointManager as CheckpointManager
    from onsave.trainer.attach import attach as attach
    from onsave.trainer.push_to_hub_revision import PushToHubRevisionCallback as PushToHubRevisionCallback
    from onsave.trainer.registry import CALLBACKS as CALLBACKS
    from onsave.trainer.registry import get_callbacks as get_callbacks
    from onsave.trainer.registry import register_callback as register_callback

# Loaded on first use, so that `import onsave` costs nothing and imports no torch.
_MODULES = {
    "CALLBACKS": "trainer.registry",
    "get_callbacks": "trainer.registry",
    "register_callback": "trainer.registry",
    "attach": "trainer.attach",
    "PushToHubRevisionCallback": "trainer.push_to_hub_revision",
    "CheckpointManager": "run.manager",
    "Benchmark": "benchmarks.function",
    "register_benchmark": "benchmarks.catalogue",
    "launch": "launching.launch",
    "RayResourceManager": "jobs.ray.resources",
    "OnsaveError": "base.errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'onsave' has no attribute {name!r}")
    return getattr(import_module(f"onsave.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
