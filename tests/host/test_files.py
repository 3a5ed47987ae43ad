import pytest

from stoker.host.files import remove_tree, sync, write_atomically


@pytest.mark.parametrize("durable", [False, True])
def test_reader_of_the_old_file_is_undisturbed(tmp_path, durable):
    path = tmp_path / "file"
    write_atomically(path, b"old")
    assert path.stat().st_mode & 0o777 == 0o600
    with open(path, "rb") as reader:
        write_atomically(path, b"new", mode=0o666, durable=durable)
        assert reader.read() == b"old"
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o666)
    assert list(tmp_path.iterdir()) == [path]


def test_failed_write_leaves_no_draft(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "folder", b"x")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize("count", [1, 100])
def test_sync_reports_a_missing_file(tmp_path, count):
    with pytest.raises(FileNotFoundError):
        sync([tmp_path / "absent"] * count)


def test_locked_folders_are_removed_and_links_not_followed(tmp_path):
    outside, tree = tmp_path / "outside", tmp_path / "tree"
    outside.mkdir()
    (outside / "precious").touch()
    outside.chmod(0o500)
    for mode in (0o000, 0o400, 0o500):
        folder = tree / str(mode)
        (folder / "inner").mkdir(parents=True)
        (folder / "file").touch(0)
        (folder / "link").symlink_to(outside)
        folder.chmod(mode)
    tree.chmod(0o500)
    (tmp_path / "link").symlink_to(outside)
    for path in (tree, tmp_path / "link", tree, outside / "precious/absent"):
        remove_tree(path)
    assert sorted(tmp_path.rglob("*")) == [outside, outside / "precious"]
    assert outside.stat().st_mode & 0o777 == 0o500
