# MOVED
# ruff: noqa
from onsave.checkpoints.state.pending import prepare_output_dir as prepare_folder, PendingCheckpoint as Draft
