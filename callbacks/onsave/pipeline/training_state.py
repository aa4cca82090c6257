"""`resume_from_hub`: the newest whole checkpoint, optimizer included, on a branch of its own."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onsave.base.errors import OnsaveError
from onsave.base.files import files_in, remove_folder, whole_folder, write_json
from onsave.base.logging import logger
from onsave.checkpoints import layout
from onsave.checkpoints.export import source_files
from onsave.checkpoints.stamp import STAMP, read_stamp
from onsave.ledger.view import Entry
from onsave.pipeline.publish import Publisher
from onsave.settings.run import Settings
from onsave.stores.manifest import Digest, Manifest

if TYPE_CHECKING:
    from onsave.stores.hub import HubStore

# Not training_args.bin, which holds the token, nor whatever other callbacks put in the folder.
_STATE = re.compile(
    r"onsave-checkpoint\.json|trainer_state\.json|latest|(scheduler|scaler|optimizer)\.pt|(rng|extra)_state(_\d+)?\.pth?"
    r"|(optimizer|pytorch_model_fsdp)\.bin|(optimizer_0|pytorch_model_fsdp_0|global_step\d+)/.+"
)


def state_files(checkpoint: Path) -> list[str]:
    return sorted({*source_files(checkpoint), *filter(_STATE.fullmatch, files_in(checkpoint))})


def upload_state(
    entry: Entry, settings: Settings, publisher: Publisher, hub: "HubStore", on_progress: Callable[[], None]
) -> None:
    head = publisher.claim(settings.state_branch)
    if not (head and head.manifest and head.manifest.save_id == entry.save.save_id):
        source = (entry.state_pin, entry.save.state_files)
        publisher.send(entry, settings.state_branch, head, files_in(entry.state_pin), {}, source, on_progress)
    with suppress(OnsaveError):  # the next upload tries again
        hub.forget_history(settings.state_branch)
    remove_folder(entry.state_pin)


def download_state(hub: "HubStore", commit: str, manifest: Manifest, output_dir: Path) -> None:
    dest = layout.folder_of(output_dir, manifest.step)
    logger.info(f"downloading the training state of step {manifest.step} from {hub.repo}.")
    with whole_folder(dest) as folder:
        for name, digest in manifest.files.items():
            hub.download(commit, name, folder)
            if Digest.of_file(folder / name) != digest:
                raise OnsaveError(
                    f"{name} in the training state on {hub.repo} differs from its manifest, so it is not used. "
                    "Start again to download it anew, or delete that branch to train from the start."
                )
        shutil.rmtree(folder / ".cache", ignore_errors=True)  # the client's notes on what it fetched
        if stamp := read_stamp(folder):  # it also lists what was not sent, such as PEFT's model card
            sent = {name: size for name, size in stamp.files.items() if name in manifest.files}
            write_json(folder / STAMP, asdict(replace(stamp, files=sent)))
