import pytest

from onsave.base.errors import OnsaveError
from onsave.export.destination import new_folder


def test_a_file_that_appears_meanwhile_stays_and_so_does_the_model(tmp_path):
    (dest := tmp_path / "soup").mkdir()
    with pytest.raises(OnsaveError, match="is left as it is") as raised, new_folder(dest) as model:
        model.mkdir()
        (model / "weights").touch()
        (dest / "notes.txt").touch()
    [kept] = tmp_path.glob("soup-*")
    assert [path.name for path in dest.iterdir()] == ["notes.txt"] and (kept / "weights").exists()
    assert str(kept) in str(raised.value)


def test_only_what_a_killed_export_to_this_folder_left_is_removed(tmp_path):
    for name in ("_tmp-0a1b2c3d-a[1]", "_tmp-0a1b2c3d-a1", "_tmp-0a1b2c3d-b-a[1]"):
        (tmp_path / name).mkdir()
    with new_folder(tmp_path / "a[1]") as model:
        model.mkdir()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_tmp-0a1b2c3d-a1", "_tmp-0a1b2c3d-b-a[1]", "a[1]"]
