"""An FSDP2 run on two hosts, with no setting that tells gloo which network to use."""

import os
import signal
import socket
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

import onsave
from onsave.base.errors import Exit
from onsave.checkpoints.integrity import why_unresumable
from onsave.checkpoints.layout import folders_in
from tests.support import ranks
from tests.support.hosts import two_hosts  # noqa: F401
from tests.support.resuming import Hook, assert_same, make_trainer, state_of

pytestmark = pytest.mark.slow
CALLBACKS = ["auto_resume", "async_checkpoint", "save_on_preemption"]


def start_like_nccl():
    """NCCL finds the network by itself, whatever a host's name resolves to. So training's own group is told."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "cable")
        dist.init_process_group("gloo", timeout=timedelta(minutes=5))


def train(hosts, name_is_loopback, folder, callbacks, preempt_at=None):
    hosts.enter(name_is_loopback=name_is_loopback)
    if name_is_loopback:
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
        start_like_nccl()
    steps = []

    def on_step_begin(state, control):
        steps.append(state.global_step + 1)
        assert len(psutil.Process().net_connections()) <= connections and "GLOO_SOCKET_IFNAME" not in os.environ
        if steps[-1] == preempt_at and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    trainer = make_trainer(
        folder, "dense", "fsdp2", callbacks=(), extra=[Hook(on_step_begin=on_step_begin)], max_steps=8
    )
    dist.barrier()
    connections = len(psutil.Process().net_connections())
    if callbacks:
        onsave.attach(trainer, callbacks=callbacks)
    trainer.train()
    return steps, state_of(trainer.model, trainer.optimizer)


@pytest.mark.parametrize("name_is_loopback", [pytest.param(False, marks=pytest.mark.extended), True])
def test_asynchronous_saves_a_preemption_and_a_resume(two_hosts, name_is_loopback, tmp_path):  # noqa: F811
    where = train, two_hosts, name_is_loopback
    preempted = ranks.Ranks(*where, tmp_path / "run", CALLBACKS, preempt_at=5, world=2)
    assert preempted.join() == [Exit.PREEMPTED] * 2, preempted.output
    assert list(folders_in(tmp_path / "run")) == [2, 4, 5]

    steps, state = ranks.run(*where, tmp_path / "run", CALLBACKS, world=2)[0]
    assert steps == [6, 7, 8]
    assert_same(state, ranks.run(*where, tmp_path / "stock", [], world=2)[0][1])
    found = {step: why_unresumable(folder) for step, folder in folders_in(tmp_path / "run").items()}
    assert found == dict.fromkeys([2, 4, 5, 6, 8])
