"""onsave: every checkpoint becomes a verified revision, and every revision gets its benchmark scores.

The names below are the public interface. Everything in a submodule is private.
"""

from typing import TYPE_CHECKING

from onsave._public import __all__, __dir__, __getattr__  # noqa: F401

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
