import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onsave.scores.result import InvalidResult, JobOutput, read_result


def test_standard_errors_are_paired_with_their_metrics(tmp_path):
    (tmp_path / "result.json").write_text('\ufeff{"acc": 1, "acc_stderr": 0.25, "other_stderr": 2, "=<b>": -3}')
    assert read_result(tmp_path) == JobOutput({"acc": 1.0, "other_stderr": 2.0, "=<b>": -3.0}, {"acc": 0.25})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not JSON"),
        (b"accuracy: 1", "not JSON"),
        (b"\xff\xfe\xfd", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="deep"),
        (b"[1]", "not an object"),
        (b"{}", "empty"),
        (b'{"a": NaN}', '"a" is nan, which is not a finite number'),
        (b'{"a": 1e999}', "not a finite number"),
        pytest.param(b'{"a": 1' + b"0" * 400 + b"}", "not a finite number", id="huge"),
        (b'{"a": true}', "not a finite number"),
        (b'{"a": "0.5"}', "not a finite number"),
        (b'{"a": {"b": 1}}', "not a finite number"),
        (b'{"\\u001b[2J": 1}', "printable"),
        (b'{"\\ud800": 1}', "printable"),
    ],
)
def test_a_bad_result_is_refused_with_the_reason(tmp_path, content, reason):
    (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(InvalidResult, match=reason):
        read_result(tmp_path)


def test_a_result_may_have_16_mib_and_no_more(tmp_path):
    (tmp_path / "result.json").write_bytes(b'{"a": 1}'.ljust(16 * 2**20))
    assert read_result(tmp_path).scores == {"a": 1}
    (tmp_path / "result.json").write_bytes(b'{"a": 1}'.ljust(16 * 2**20 + 1))
    with pytest.raises(InvalidResult, match="over 16 MiB"):
        read_result(tmp_path)


def test_a_missing_result_says_where_to_write_it(tmp_path):
    with pytest.raises(InvalidResult, match="ONSAVE_RESULT"):
        read_result(tmp_path)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "result.json")
    with pytest.raises(InvalidResult, match="not a file"):
        read_result(tmp_path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.text(max_size=4), st.floats() | st.integers() | st.none() | st.text(max_size=2), max_size=3))
def test_what_is_accepted_can_be_stored_as_strict_json(tmp_path, result):
    (tmp_path / "result.json").write_text(json.dumps(result))
    try:
        scores = read_result(tmp_path).scores
    except InvalidResult:
        return
    assert json.loads(json.dumps(scores, allow_nan=False, ensure_ascii=False).encode()).keys() == result.keys()


def test_the_share_of_cut_off_answers_is_not_a_score(tmp_path):
    (tmp_path / "result.json").write_text('{"a": 1, "_truncated": 0.25}')
    result = read_result(tmp_path)
    assert (result.scores, result.truncated) == ({"a": 1}, 0.25)
    for content, message in {'{"_truncated": 0}': "is empty", '{"a": 1, "_truncated": 25}': "from 0 to 1"}.items():
        (tmp_path / "result.json").write_text(content)
        with pytest.raises(InvalidResult, match=message):
            read_result(tmp_path)
