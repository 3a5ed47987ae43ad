import errno

import asyncinotify

from stoker.host.watch import FolderWatcher
from tests.support.waiting import until


async def test_a_watch_outlives_another_on_the_same_folder(tmp_path):
    watcher, first, second = FolderWatcher(), [], []
    with watcher.watch(tmp_path, first.append):
        with watcher.watch(tmp_path, second.append):
            (tmp_path / "a").touch()
            await until(lambda: "a" in first and "a" in second)
        (tmp_path / "b").touch()
        await until(lambda: "b" in first)

    assert "b" not in second


async def test_it_polls_when_the_user_is_out_of_watches(tmp_path, monkeypatch):
    def exhausted(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(asyncinotify.Inotify, "add_watch", exhausted)
    names = []

    with FolderWatcher().watch(tmp_path, names.append):
        await until(lambda: names)

    assert names[0] == ""
