import pytest

from onsave.base.errors import Problems
from onsave.settings import jobs
from onsave.settings.parse import parse_settings, stored_settings

SECTIONS = {"launch": jobs.LaunchSettings, "local": jobs.LocalSettings, "cluster": jobs.ClusterSettings}
NUMBERS = [
    (block, key)
    for block, section in SECTIONS.items()
    for key, schema in section.model_json_schema()["properties"].items()
    if "integer" in str(schema)
]


@pytest.mark.parametrize(("block", "key"), NUMBERS)
def test_every_count_and_size_has_a_limit(block, key):
    with pytest.raises(Problems, match=rf"{block}\.{key}: must be .*, not .?10000000000000000"):
        parse_settings({block: {key: "10000000000000000"}})


def test_memory_without_a_unit_is_refused():
    with pytest.raises(Problems, match="with a unit as in 64GiB, not 64"):
        parse_settings({"benchmarks": [{"name": "a", "command": "true", "resources": {"memory": 64}}]})


def test_stored_settings_open_whatever_their_size():
    stored = {
        "launch": {"nodes": 10**9},
        "benchmarks": [{"name": "a", "command": ["true"], "resources": {"memory": 64}}],
    }
    assert stored_settings(stored).stored() == stored
