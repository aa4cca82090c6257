"""What publishing costs training, and how long a checkpoint takes to become a verified revision.

The Hub is the tests' loopback server, in this process. The contenders run in processes of their own.
"""

import os
import shutil
import statistics
import time
import uuid
from pathlib import Path
from typing import Any

from perf.measure import Row, interleave, seconds
from tests.support import ranks, tiny
from tests.support.hub import TOKEN, Hub

_SAVES = 3


def measure(scratch: Path, scale: int) -> list[Row]:
    os.environ.update(HF_TOKEN=TOKEN, HF_HOME=str(scratch / "hf"), HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    size = f"{scale / 10:g} GB"

    def contender(function: Any, *args: Any, xet: bool = False) -> Any:
        def run() -> float:
            hub = Hub()  # a new one, or the second upload of the same bytes would be skipped
            try:
                env = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": str(int(not xet))}
                return ranks.run(
                    function, scratch / "out", scale, *args, env=env | {"HF_XET_CACHE": str(scratch / "out/_xet")}
                )[0]
            finally:
                hub.close()
                shutil.rmtree(scratch / "out")

        return run

    added = interleave({"ours": contender(_added_to_a_save, True), "stock": contender(_added_to_a_save, False)})
    rows = [
        Row(
            f"Time added to a save of {size}", "ms", added["ours"], "stock `push_to_hub`", added["stock"], "under 20 ms"
        )
    ]
    for transport, xet in (("LFS", False), ("Xet", True)):
        took = interleave({"ours": contender(_to_revision, xet=xet), "bare": contender(_upload_folder, xet=xet)})
        label = f"Save to verified revision, {size}, {transport}"
        rows.append(Row(label, "s", took["ours"], "`upload_folder`", took["bare"], "at most 1.2 at 1 GB"))
    return rows


def _trainer(out: Path, scale: int, **arguments: Any) -> Any:
    from huggingface_hub import constants
    from transformers import Trainer

    constants.HF_HUB_DISABLE_XET = os.environ["HF_HUB_DISABLE_XET"] == "1"
    model = tiny.model(hidden_size=1024, intermediate_size=3072, num_hidden_layers=2 * scale)
    args = tiny.arguments(out, save_steps=1, save_only_model=True, optim="sgd", hub_model_id=_repo(), **arguments)
    return Trainer(model, args, train_dataset=tiny.dataset(), processing_class=tiny.tokenizer())


def _repo() -> str:
    return f"acme/{uuid.uuid4().hex}"


def _timed(owner: Any, name: str, into: list[float]) -> None:
    stock = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return stock(*args, **kwargs)
        finally:
            into.append(time.perf_counter() - start)

    setattr(owner, name, timed)


def _added_to_a_save(out: Path, scale: int, ours: bool) -> float:
    """The median over a run's saves of the time that the training thread spends on pushing."""
    import onsave

    trainer = _trainer(out, scale, max_steps=_SAVES, push_to_hub=not ours, hub_always_push=True, save_total_limit=1)
    pushing: list[float] = []
    bare_save: list[float] = []
    whole_save: list[float] = []
    _timed(trainer, "_save_checkpoint", bare_save)
    if ours:
        onsave.attach(trainer)
        _timed(trainer.callback_handler, "on_save", pushing)
    else:
        _timed(trainer, "_push_from_checkpoint", pushing)
    _timed(trainer, "_save_checkpoint", whole_save)
    trainer.train()
    return 1000 * statistics.median(a + b - c for a, b, c in zip(pushing, whole_save, bare_save, strict=True))


def _to_revision(out: Path, scale: int) -> float:
    """From the end of the Trainer's save until the record says published."""
    from transformers import TrainerCallback

    import onsave
    from onsave.ledger.ledger import Ledger

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            time.sleep(3)  # in a real run the worker has started long before the first save

        def on_save(self, *args: Any, **kwargs: Any) -> None:
            os.sync()
            self.saved_at = time.perf_counter()

    trainer = _trainer(out, scale, max_steps=1)
    trainer.add_callback(clock := Clock())
    onsave.attach(trainer)
    trainer.train()
    while (entry := Ledger(out).read_step(1)[-1]).state == "pending":
        time.sleep(0.02)
    assert entry.state == "published", entry.reason
    return time.perf_counter() - clock.saved_at


def _upload_folder(out: Path, scale: int) -> float:
    from huggingface_hub import HfApi

    _trainer(out, scale, max_steps=1).train()
    os.sync()
    api = HfApi()
    repo = api.create_repo(_repo()).repo_id
    return seconds(lambda: api.upload_folder(repo_id=repo, folder_path=out / "checkpoint-1"))
