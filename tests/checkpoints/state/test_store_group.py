"""The writer's collectives, when values are large and when other ranks are slow or dead."""

import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from onsave import CheckpointManager, OnsaveError
from onsave.checkpoints.ranks import rank
from onsave.checkpoints.state import pending, store_group
from onsave.checkpoints.state.store_group import StoreGroup
from tests.support import ranks
from tests.support.many_ranks import one_rank_of
from tests.support.resuming import make_loop
from tests.support.waiting import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("address", ["env://", "file://{}/store"])
def test_a_value_over_the_stores_limit_arrives_and_no_key_is_left(address, tmp_path):
    def main():
        dist.init_process_group("gloo", address.format(tmp_path), rank=int(os.environ["RANK"]), world_size=2)
        group, store = StoreGroup(), dist.distributed_c10d._get_default_store()
        before = store.num_keys()
        dist.barrier()
        assert group.gather(bytes([rank()]) * 9_000_000) == [b"\0" * 9_000_000, b"\1" * 9_000_000]
        dist.barrier()
        assert store.num_keys() == before
        dist.barrier()

    ranks.run(main, world=2)


def test_a_rank_that_does_not_answer_is_named_after_the_runs_timeout():
    with one_rank_of(2):
        dist.distributed_c10d._get_default_store().set_timeout(timedelta(milliseconds=1))
        group = StoreGroup()
        for _ in range(2):
            with pytest.raises(OnsaveError, match=r"rank 1 has not answered within the run's timeout.*ddp_timeout"):
                group.gather(None)


def test_a_back_end_without_a_store_is_refused(monkeypatch):
    monkeypatch.setattr(dist, "get_backend", lambda: "mpi")  # torch's wheels are built without it
    with one_rank_of(2), pytest.raises(OnsaveError, match="Use nccl or gloo"):
        StoreGroup()


def crash_after_a_save(folder, other_rank_saves):
    """Rank 0's training fails. Rank 1 has either never begun the save, or is slower than rank 0 is patient."""
    store_group._HEARTBEAT_SECONDS, store_group._SILENCE_SECONDS = 0.05, 3 if other_rank_saves else 0.1
    loop, write = make_loop(mode="ddp"), pending.PendingCheckpoint._write_files
    if rank() == 1:
        pending.PendingCheckpoint._write_files = lambda self: (time.sleep(4), write(self))
    with pytest.raises(KeyError), CheckpointManager(folder, **loop, callbacks=["async_checkpoint"]) as manager:
        if rank() == 0 or other_rank_saves:
            manager.save(1)
        if rank() == 1:
            wait_until((folder / "ended").exists)
        raise KeyError
    (folder / "ended").touch()


@pytest.mark.slow
@pytest.mark.parametrize("other_rank_saves", [False, True])
def test_after_a_crash_the_save_waits_for_a_slow_rank_but_not_for_a_dead_one(other_rank_saves, tmp_path):
    started = ranks.Ranks(crash_after_a_save, tmp_path, other_rank_saves, world=2)
    started.results()
    assert (tmp_path / "checkpoint-1").exists() == other_rank_saves
    assert ("rank 1 has stopped" in started.output) != other_rank_saves
