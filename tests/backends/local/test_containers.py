"""Against real Podman, with an image made of this machine's own programs."""

import os
import re
import shutil
import subprocess
import tarfile

import pytest

from stoker.backends.interface import RejectedError
from stoker.spec.resources import ResourceSpec
from tests.backends.local.rig import Files

IMAGE = ResourceSpec(image_id="docker:localhost/stoker-test")


@pytest.fixture
def podman(rig, monkeypatch):
    if not shutil.which("podman"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("podman is not installed")
    store = rig.folder / "podman"
    store.mkdir()
    (store / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{store}/graph"\n'
        f'runroot = "/tmp/podman-{os.getpid()}"\n'
    )
    # So that it also works inside a container or a small VM.
    (store / "containers.conf").write_text(
        "[containers]\n"
        'default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
        '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nruntime = "runc"\n'
    )
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(store / "storage.conf"))
    monkeypatch.setenv("CONTAINERS_CONF", str(store / "containers.conf"))

    def run(*arguments):
        return subprocess.check_output(["podman", *arguments], text=True)

    programs = [shutil.which(name) for name in ("bash", "cat", "sleep")]
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    with tarfile.open(store / "image.tar", "w", dereference=True) as archive:
        for path in {*programs, *libraries}:
            archive.add(path)
    run("import", "--quiet", store / "image.tar", "localhost/stoker-test")
    rig.configure(container_runtime="podman")
    yield run
    shutil.rmtree(f"/tmp/podman-{os.getpid()}", ignore_errors=True)


@pytest.mark.slow
async def test_setup_and_run_share_one_container_that_stop_removes(rig, podman):
    workload = rig.task(
        'cat /made /data/m w; echo "$TOKEN"; [[ -e /usr/bin/ls ]] || echo inside; echo r > result',
        setup="echo s > /made; sleep 600 &",
        env={"TOKEN": "hunter2\n$(x)"},
        workdir=Files({"w": "w"}),
        mounts={"/data": Files({"m": "m"})},
    )
    attempt = await rig.start(workload, resources=IMAGE, grace=5)
    assert (await rig.seen(attempt)).status == "SUCCEEDED", rig.log(attempt)
    assert "hunter2" not in podman("inspect", f"{attempt.key}.0")
    assert [item async for item in rig.backend.exec(attempt, 0, ["cat", "/made"])] == [b"s\n", 0]
    await rig.backend.stop(attempt)
    assert rig.log(attempt).endswith("s\nmwhunter2\n$(x)\ninside\n")
    assert (attempt.folders.results / "result").read_text() == "r\n"
    assert podman("ps", "--all", "--quiet") == ""


@pytest.mark.slow
async def test_stop_sends_term_into_the_container(rig, podman):
    workload = rig.task("trap 'echo told; exit 0' TERM; echo up; sleep 600 & wait")
    attempt = await rig.start(workload, resources=IMAGE, grace=20)
    await rig.printed(attempt, "up\n")
    await rig.backend.stop(attempt)
    assert rig.log(attempt).endswith("told\n")
    assert (await rig.seen(attempt)).status == "CANCELLED"


async def test_an_image_is_refused_without_a_runtime(rig):
    with pytest.raises(RejectedError, match="container_runtime"):
        await rig.start(rig.task("true"), resources=IMAGE)
