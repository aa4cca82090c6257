"""Loads each public name on first use, so that `import onsave` costs nothing and imports no torch."""

from importlib import import_module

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
