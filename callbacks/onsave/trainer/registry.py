"""Callbacks by name: ours, those that users register, and those that other packages install."""

import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any, TypeVar

from onsave.base.errors import BadInput, Problem, unknown, warn_or_raise
from onsave.settings.parse import parse_settings
from onsave.settings.run import PUSH, TOP_LEVEL_KEYS, TRAINER_KEYS
from onsave.settings.types import canonical

if TYPE_CHECKING:
    from transformers import TrainerCallback

Factory = Callable[..., "TrainerCallback"]
F = TypeVar("F", bound=Factory)

_GROUP = "onsave.callbacks"
_BUILT_IN = {
    PUSH: "PushToHubRevisionCallback",
    "auto_resume": "AutoResumeCallback",
    "save_on_preemption": "SaveOnPreemptionCallback",
    "async_checkpoint": "AsyncCheckpointCallback",
}


class _Registry(MutableMapping[str, Factory]):
    """A callback is imported when it is first asked for, so a broken plugin harms only the recipes that name it."""

    def __init__(self) -> None:
        targets = {canonical(plugin.name): plugin.value for plugin in entry_points(group=_GROUP)}
        targets |= {name: f"onsave.trainer.{name}:{cls}" for name, cls in _BUILT_IN.items()}
        # New objects: once the importlib_metadata backport is imported, `entry_points` returns its own class.
        self._known: dict[str, Factory | EntryPoint] = {
            name: EntryPoint(name, target, _GROUP) for name, target in targets.items()
        }

    def origin_of(self, name: str) -> tuple[object, object] | None:
        """Where a name's callback is defined. Nothing is imported: this may be called while that module loads."""
        found = self._known.get(canonical(name))
        return (found.module, found.attr) if isinstance(found, EntryPoint) else found and _origin(found)

    def __getitem__(self, name: str) -> Factory:
        found = self._known[canonical(name)]
        if not isinstance(found, EntryPoint):
            return found
        try:
            return found.load()
        except Exception as error:
            raise BadInput(f'the callback "{name}" ({found.value}) cannot be imported: {error!r}') from error

    def __contains__(self, name: object) -> bool:
        return canonical(name) in self._known

    def __setitem__(self, name: str, factory: Factory) -> None:
        self._known[canonical(name)] = factory

    def __delitem__(self, name: str) -> None:
        del self._known[canonical(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)


_registry = _Registry()
CALLBACKS: MutableMapping[str, Factory] = _registry


def register_callback(name: str) -> Callable[[F], F]:
    """A decorator that lets recipes name a `TrainerCallback` class, or a function that makes a callback."""
    if not isinstance(name, str):
        raise BadInput('register_callback needs a name. Write @onsave.register_callback("my_callback").')

    def register(factory: F) -> F:
        if _registry.origin_of(name) not in (None, _origin(factory)):
            raise BadInput(f'there is a callback named "{name}" already. Choose another name.')
        CALLBACKS[name] = factory
        return factory

    return register


def get_callbacks(train_config: Any, model_config: Any = None) -> list["TrainerCallback"]:
    """The callbacks that `train_config.callbacks` names, with the keys that `train_config` has as attributes."""
    names = ("onsave", *TOP_LEVEL_KEYS, *TRAINER_KEYS)
    keys = {name: value for name in names if (value := getattr(train_config, name, None)) is not None}
    wanted = [*parse_settings(keys).callbacks, *([PUSH] if getattr(train_config, PUSH, False) else [])]
    keys.pop("callbacks", None)
    return make_callbacks(wanted, model_config, keys)


def make_callbacks(names: Iterable[str], model_config: Any, keys: dict[str, Any]) -> list["TrainerCallback"]:
    names = list(dict.fromkeys(names))
    warn_or_raise(callback_problems(names))
    return [_make(CALLBACKS[name], model_config, keys) for name in names]


def callback_problems(names: Iterable[str]) -> list[Problem]:
    return [
        Problem(unknown("callback", name, CALLBACKS), ("callbacks", place))
        for place, name in enumerate(names)
        if name not in CALLBACKS
    ]


def _make(factory: Factory, model_config: Any, keys: dict[str, Any]) -> "TrainerCallback":
    from onsave.trainer.callback import OnsaveCallback

    if isinstance(factory, type) and issubclass(factory, OnsaveCallback):
        return factory(model_config, **keys)
    asks = "model_config" in inspect.signature(factory).parameters
    return factory(**{"model_config": model_config} if asks else {})


def _origin(factory: Factory) -> tuple[object, object]:
    """The same for a definition that is run again, as in a notebook."""
    return getattr(factory, "__module__", None), getattr(factory, "__qualname__", factory)
