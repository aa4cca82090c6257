"""Reads a pickle as data. Nothing that it names is imported or called."""

import pickle
from collections import OrderedDict
from typing import IO, Any, ClassVar

_CONTAINERS = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}


class Inert:
    """Stands in for a class or function, and keeps what the pickle would have given to it."""

    name: ClassVar[str]  # such as "torch.float32"
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    # How a pickle fills subclasses of dict and list.
    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.names: set[str] = set()  # all that the pickle asked for

    def find_class(self, module: str, name: str) -> Any:
        self.names.add(full_name := f"{module}.{name}")
        return _CONTAINERS.get(full_name) or type("Inert", (Inert,), {"name": full_name})

    def persistent_load(self, reference: Any) -> Any:
        return reference
