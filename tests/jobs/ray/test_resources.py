import pytest
from hypothesis import given
from hypothesis import strategies as st

from onsave.base.errors import BadInput
from onsave.jobs.ray.resources import WorkerRequest, place_workers

NODES = [{"CPU": 4}, {"CPU": 96, "GPU": 8, "memory": 2**39}, {"CPU": 30, "GPU": 4, "memory": 2**36}]


@pytest.mark.parametrize(
    ("request_", "bundles", "strategy"),
    [
        (WorkerRequest(workers=2, gpus=2), [{"CPU": 15, "GPU": 2}] * 2, "PACK"),
        (WorkerRequest(gpus=8), [{"CPU": 96, "GPU": 8}], "PACK"),
        (WorkerRequest(workers=3, spread=True), [{"CPU": 1}] * 3, "SPREAD"),
        (WorkerRequest(workers=5, cpus=3, per_host=4), [{"CPU": 12}, {"CPU": 3}], "STRICT_SPREAD"),
        (WorkerRequest(gpus=1, memory=2**37), [{"CPU": 7, "GPU": 1, "memory": 2**37}], "PACK"),
        (WorkerRequest(workers=2, whole_nodes=True), [{"CPU": 96, "GPU": 8}, {"CPU": 30, "GPU": 4}], "STRICT_SPREAD"),
    ],
)
def test_placements(request_, bundles, strategy):
    placement = place_workers(request_, NODES)
    assert (placement.bundles, placement.strategy) == (bundles, strategy)


@pytest.mark.parametrize(
    "asked",
    [
        {"gpus": 9},
        {"workers": 4, "gpus": 3},  # 12 GPUs exist, but not in threes
        {"workers": 3, "gpus": 1, "per_host": 1},
        {"workers": 3, "whole_nodes": True},
        {"gpus": 8, "memory": 2**40},
    ],
)
def test_what_can_never_fit_is_refused_with_the_nodes_named(asked):
    with pytest.raises(BadInput, match=r"can never fit .* 1 x \(96 CPU, 8 GPU, 512 GiB\)"):
        place_workers(WorkerRequest(**asked), NODES)


@pytest.mark.parametrize("asked", [{"workers": 0}, {"gpus": 0.5}, {"cpus": -1}, {"whole_nodes": True, "gpus": 1}])
def test_invalid_requests(asked):
    with pytest.raises(BadInput):
        WorkerRequest(**asked)


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 8)), min_size=1, max_size=5))
def test_every_gpu_can_have_a_worker_however_few_the_cpus(sizes):
    nodes = [{"CPU": cpus, "GPU": gpus} for cpus, gpus in sizes]
    total = sum(node["GPU"] for node in nodes)
    assert len(place_workers(WorkerRequest(workers=total, gpus=1), nodes).workers) == total


@given(st.integers(1, 20), st.integers(1, 4))
def test_no_worker_is_lost_to_rounding(workers, per_host):
    placement = place_workers(WorkerRequest(workers=workers, gpus=1, per_host=per_host), [{"CPU": 3, "GPU": 4}] * 20)
    assert len(placement.workers) == sum(bundle["GPU"] for bundle in placement.bundles) == workers
    for index, bundle in enumerate(placement.bundles):
        assert sum(part["CPU"] for home, part in placement.workers if home == index) == bundle["CPU"]
