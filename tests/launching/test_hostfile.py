import pytest

from onsave.base.errors import BadInput
from onsave.launching.hostfile import read_hostfile


def read(tmp_path, content):
    path = tmp_path / "hosts"
    path.write_bytes(content)
    return read_hostfile(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_as_people_write_it(tmp_path, encoding):
    content = "\ufeff# é\r\n\r\nzeta\tslots=8  # the master\r\n  me@alpha-1.lab slots = 4\r\n10.0.0.7".encode(encoding)
    assert list(read(tmp_path, content).items()) == [("zeta", 8), ("me@alpha-1.lab", 4), ("10.0.0.7", 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a slots=1\n\nA slots=2\n", 'line 3: the host "A" is listed twice'),
        (b"a slots=0", "line 1: .* not a number of slots"),
        (b"a slots=1\r\nb slots=two", "line 2: .* not a number of slots"),
        (b"a 4", "line 1: .* not a number of slots"),
        (b"a slots=1 2", "line 1: .* not a number of slots"),
        (b"slots=4", "line 1: .* not a host name"),
        (b"-v slots=1", "line 1: .* not a host name"),
        (b"# nothing\n", "line 1: there is no host"),
        (b"caf\xe9 slots=1", "not UTF-8"),
    ],
)
def test_mistakes_name_their_line(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(BadInput, match="cannot be read"):
        read_hostfile(tmp_path / "absent")
