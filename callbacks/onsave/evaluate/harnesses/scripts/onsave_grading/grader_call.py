"""Runs inside the sandbox, and calls one function of a task there.

No sandbox can start inside another. So a call of `code_eval` ends the run with a request. The harness tests those
programs, and repeats the run with the result.
"""

import base64
import importlib.util
import json
import os
import pickle
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

_NEW_PROCESS = ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec", "subprocess.Popen")
_PROCESS_MODULES = ("multiprocessing.popen_", "multiprocessing.synchronize", "multiprocessing.resource_tracker")


def main() -> None:
    file, name, arguments, keywords, results, may_fork = pickle.loads(base64.b64decode(sys.stdin.read()))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def end_with(**reply: Any) -> NoReturn:
        json.dump(reply, replies, default=lambda value: value.tolist())
        replies.close()
        os._exit(0)  # the task could catch an exception, and count it as a wrong answer

    def compute(predictions: Any, references: Any, k: Any = (1, 10, 100), timeout: float = 3, **_: Any) -> Any:
        request = json.dumps([list(map(list, predictions)), list(references), list(map(int, k)), timeout])
        return results[request] if request in results else end_with(code_eval=request)

    def load(path: str, *more: Any, **options: Any) -> Any:
        if Path(path).stem == "code_eval":
            return SimpleNamespace(compute=compute)
        return _from_evaluate("load")(path, *more, **options)

    def find_beside(name: str, *_: Any) -> ModuleSpec | None:
        """Landlock lets no one list the folder, which Python's own search does."""
        beside = Path(file).with_name(f"{name}.py")
        return importlib.util.spec_from_file_location(name, beside) if beside.exists() else None

    def refuse_processes(event: str, details: tuple[Any, ...]) -> None:
        if event in _NEW_PROCESS or (event == "import" and details[0].startswith(_PROCESS_MODULES)):
            end_with(needs_processes=True)

    if not may_fork:
        sys.addaudithook(refuse_processes)
    if not Path(file).with_name("evaluate.py").exists():
        sys.modules["evaluate"] = metrics = ModuleType("evaluate")
        vars(metrics).update(load=load, __getattr__=_from_evaluate, __spec__=ModuleSpec("evaluate", None))
    sys.meta_path.append(SimpleNamespace(find_spec=find_beside))
    spec: Any = importlib.util.spec_from_file_location("task", file)
    sys.modules["task"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    end_with(value=getattr(module, name)(*arguments, **keywords))


def _from_evaluate(name: str) -> Any:
    """Importing the real package takes seconds, so it waits until more than `code_eval` is needed."""
    if name.startswith("__"):
        raise AttributeError(name)
    own = sys.modules.pop("evaluate")
    try:
        return getattr(importlib.import_module("evaluate"), name)
    finally:
        sys.modules["evaluate"] = own
