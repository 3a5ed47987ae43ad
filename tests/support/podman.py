"""Real Podman with a store of its own, and an image made of this machine's own programs."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile

import pytest

IMAGE_ID = "docker:localhost/stoker-test"


class Podman:
    """Use as `with`. Calling it runs a podman command; `env` leads other processes to its store."""

    def __init__(self, folder):
        if not shutil.which("podman"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("podman is not installed")
        self._store = folder / "podman"
        self.env = {
            "CONTAINERS_STORAGE_CONF": str(self._store / "storage.conf"),
            "CONTAINERS_CONF": str(self._store / "containers.conf"),
        }

    def __call__(self, *arguments):
        return subprocess.check_output(["podman", *arguments], text=True, env=os.environ | self.env)

    def __enter__(self):
        store = self._store
        store.mkdir()
        self._run_root = tempfile.mkdtemp(dir="/tmp")  # Podman limits this path's length
        (store / "storage.conf").write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{store}/graph"\n'
            f'runroot = "{self._run_root}"\n'
        )
        # So that it also works inside a container or a small VM.
        (store / "containers.conf").write_text(
            "[containers]\n"
            'default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
            '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "runc"\n'
        )
        programs = [shutil.which(name) for name in ("bash", "cat", "sleep")]
        libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
        with tarfile.open(store / "image.tar", "w", dereference=True) as archive:
            for path in {*programs, *libraries}:
                archive.add(path)
        self("import", "--quiet", store / "image.tar", IMAGE_ID.removeprefix("docker:"))
        return self

    def __exit__(self, *_):
        shutil.rmtree(self._run_root, ignore_errors=True)
