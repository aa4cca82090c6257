"""The exchange between steps."""

import os
import threading
from concurrent.futures import wait
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from onsave.checkpoints.layout import folders_in
from onsave.checkpoints.ranks import rank
from onsave.trainer import exchange
from onsave.trainer.callback import SharedCallback
from onsave.trainer.exchange import Exchange
from tests.support import ranks, tiny
from tests.support.resuming import Hook
from tests.support.waiting import wait_until


def exchange_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("onsave-exchange")]


def test_a_single_process_receives_at_the_same_step():
    one, heard = Exchange(), []
    send = one.subscribe([None, {"a": (1, 2)}, 0].pop, lambda values: heard.append(values))
    one.subscribe(lambda: None, lambda values: pytest.fail("nothing was offered"))
    send("before training")
    one.open()
    one.after_step()
    send("now")
    one.after_step()
    one.after_step()
    assert heard == [[0], ["now", {"a": [1, 2]}]]


def train_with_offers(folder):
    trainer, heard = tiny.trainer(folder, max_steps=6, save_steps=100), []

    def offer():
        return {"from": rank(), "at": step} if (step := trainer.state.global_step) == 2 + rank() else None

    def receive(values):
        assert threading.current_thread() is threading.main_thread()
        heard.append((trainer.state.global_step, values))
        trainer.control.should_save = True

    last_words, at_the_end = ["last"], []
    shared = SharedCallback.of(trainer)
    shared.exchange.subscribe(offer, receive)
    shared.exchange.subscribe(
        lambda: last_words.pop() if trainer.state.global_step == 6 and last_words else None, at_the_end.extend
    )
    trainer.train()
    assert not exchange_threads() and at_the_end == ["last", "last"]
    return heard


@pytest.mark.slow
def test_all_ranks_receive_the_same_at_the_same_step_and_can_save_it(tmp_path):
    first, second = ranks.run(train_with_offers, tmp_path, world=2)
    assert first == second
    assert sorted((value["from"], value["at"]) for _, values in first for value in values) == [(0, 2), (1, 3)]
    assert set(folders_in(tmp_path)) == {step for step, _ in first} | {6}


def run_far_apart(folder, address):
    """Rank 1 takes its first step only when rank 0 has taken its last."""
    dist.init_process_group("gloo", address, rank=int(os.environ["RANK"]), world_size=2)
    one, heard, step = Exchange(), [], 0
    one.subscribe(lambda: [rank(), step] if step == 3 else None, lambda values: heard.append((step, values)))
    one.open()
    wait_until(lambda: rank() == 0 or (folder / "done").exists())
    for step in range(1, 11):  # noqa: B007
        one.after_step()
    (folder / "done").touch()
    step = "end"
    one.flush()

    exchange._KEPT_STEPS, sizes = 2, []
    for _ in range(2):
        for _ in range(20):
            one.after_step()
            dist.barrier()
        sizes.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    one.close()
    assert sizes[0] == sizes[1]
    return heard


@pytest.mark.slow
@pytest.mark.parametrize("store", ["env://", "file://{}/store"])
def test_no_rank_waits_for_another_and_the_store_does_not_grow(store, tmp_path):
    assert (
        ranks.run(run_far_apart, tmp_path, store.format(tmp_path), world=2) == [[(4, [[0, 3]]), ("end", [[1, 3]])]] * 2
    )


def test_a_signal_during_the_fetch_does_not_block_the_stores_connection(monkeypatch):
    """The fetch sees a message's number while the signal handler has yet to write the message."""
    store = dist.TCPStore("127.0.0.1", 0, 1, is_master=True, timeout=timedelta(seconds=5))

    def add(key, amount):
        count = store.add(key, amount)
        if amount:
            channel.prefetch()
            wait([channel._fetching], timeout=0.3)
        return count

    others = {name: getattr(store, name) for name in ("set", "compare_set", "multi_get")}
    monkeypatch.setattr(exchange.ranks, "private_store", lambda: SimpleNamespace(add=add, **others))
    channel = exchange._StoreChannel()
    channel.send(["preempted"])
    assert channel.take() == ["preempted"]
    channel.close()


def test_a_failed_run_leaves_no_thread_and_a_forked_process_sends_nothing(tmp_path, monkeypatch):
    trainer, heard = tiny.trainer(tmp_path, save_steps=100), []
    send = SharedCallback.of(trainer).exchange.subscribe(lambda: None, heard.extend)
    monkeypatch.setattr(exchange, "_LocalChannel", exchange._StoreChannel)
    monkeypatch.setattr(exchange.ranks, "private_store", dist.HashStore)

    def on_step_begin(state, control):
        if state.global_step == 1:
            assert exchange_threads()
            raise KeyError
        send("parent")
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: 1)
            send("child")

    trainer.add_callback(Hook(on_step_begin=on_step_begin))
    with pytest.raises(KeyError):
        trainer.train()
    assert heard == ["parent"] and not exchange_threads()
