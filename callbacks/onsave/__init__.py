"""onsave: every checkpoint becomes a verified revision, and every revision gets its benchmark scores.

The names below are the public interface. Everything in a submodule is private.
"""

from importlib import import_module

# Loaded on first use, so that `import onsave` costs nothing and imports no torch.
_HOMES = {
    "CALLBACKS": "trainer.registry",
    "get_callbacks": "trainer.registry",
    "register_callback": "trainer.registry",
    "attach": "trainer.attach",
    "PushToHubRevisionCallback": "trainer.push_to_hub_revision",
    "CheckpointManager": "manager",
    "Benchmark": "benchmarks.function",
    "register_benchmark": "benchmarks.catalogue",
    "launch": "jobs.launch",
    "RayResourceManager": "jobs.ray_resources",
    "OnsaveError": "base.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'onsave' has no attribute {name!r}")
    return getattr(import_module(f"onsave.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
