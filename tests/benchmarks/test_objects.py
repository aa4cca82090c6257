import onsave
from onsave.benchmarks.objects import unpack


def test_a_pickle_finds_a_public_name_whose_module_has_moved():
    stored = b'{"format": 1}\nconsave.manager\nCheckpointManager\n.'
    assert unpack(stored, "old") is onsave.CheckpointManager
