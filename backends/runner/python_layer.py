"""Makes a venv that sees the packages of the Python that runs this, and cannot change them.

The runner passes this text to the node's own Python, which may be as old as 3.6.
"""

import sys

if __name__ == "__main__" and sys.path[0] == "":
    del sys.path[0]  # the task's workdir, whose modules could shadow those below

import glob
import importlib.util
import os
import shlex
import site
import sysconfig
import venv


def write_command(folder: str, name: str, arguments: str) -> None:
    path = os.path.join(folder, name)
    if not os.path.lexists(path):
        python = shlex.quote(os.path.join(folder, "python"))
        with open(path, "w") as file:
            file.write(f'#!/bin/sh\nexec {python} {arguments} "$@"\n')
        os.chmod(path, 0o755)


def is_python_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK | os.X_OK)):
        return False
    with open(path, "rb") as file:
        lines = file.read(1024).split(b"\n")
    # pip starts a script through sh when the interpreter's path is long or has spaces.
    line = lines[1] if lines[0] == b"#!/bin/sh" and lines[1:2] and b"'''" in lines[1] else lines[0]
    ours = os.fsencode(os.path.join(os.path.dirname(sys.executable), "python"))
    return lines[0].startswith(b"#!") and ours in line


def spare_pip() -> "list[str]":
    """For environments made without pip: the wheel that comes with Python is importable."""
    if importlib.util.find_spec("pip"):
        return []
    bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    return [*glob.glob(bundled + "/pip-*.whl"), *glob.glob("/usr/share/python-wheels/pip-*.whl")]


def make_layer(target: str) -> None:
    venv.EnvBuilder(symlinks=True).create(target)
    commands = os.path.join(target, "bin")
    below = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; site.addsitedir({path!a})" for path in below] + spare_pip()[:1]
    packages = glob.glob(glob.escape(target) + "/lib/*/site-packages")[0]
    with open(os.path.join(packages, "zz-stoker-below.pth"), "w") as file:
        file.write("\n".join(lines) + "\n")

    for name in ("pip", "pip3", f"pip3.{sys.version_info[1]}"):
        write_command(commands, name, "-m pip")
    # Commands such as torchrun name the Python below, which would miss what `setup` installs.
    folders = [sysconfig.get_path("scripts")]
    if site.ENABLE_USER_SITE:
        folders.insert(0, os.path.join(site.getuserbase(), "bin"))
    for folder in folders:
        if folder != "/usr/bin" and os.path.isdir(folder):
            for name in os.listdir(folder):
                path = os.path.join(folder, name)
                if name not in ("conda", "mamba") and is_python_script(path):
                    write_command(commands, name, shlex.quote(path))


if __name__ == "__main__":
    make_layer(sys.argv[1])
