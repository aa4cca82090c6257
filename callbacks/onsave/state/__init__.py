"""Saves and restores training state in the Trainer's layout, for the Trainer and for raw loops.

A save creates a `PendingCheckpoint` (pending.py) and adds the state to it (saving.py, loop.py). The training thread
then writes it, or an `AsyncWriter` (async_writer.py) copies the tensors (snapshot.py, buffers.py) and writes them on
another thread (store_group.py, gil.py). restoring.py loads the state again. Both directions reach the model and the
optimizer through live.py, and a rank's part of sharded tensors through shards.py.
"""
