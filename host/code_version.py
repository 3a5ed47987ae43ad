"""Which code is installed, so that a running service can tell when it has been replaced."""

import os
import zlib

import stoker

_PACKAGE = os.path.dirname(stoker.__file__)


def installed_version() -> str:
    """The release, and a digest of the files as they are now: git installs share a release."""
    stamps = []
    for folder, subfolders, files in os.walk(_PACKAGE, followlinks=True):
        subfolders[:] = (name for name in subfolders if name != "__pycache__")
        for name in files:
            if name.endswith((".py", ".sh", ".sql")):
                try:
                    status = os.stat(f"{folder}/{name}")
                except FileNotFoundError:  # an installer is at work
                    continue
                stamps.append(f"{folder}/{name} {status.st_size} {status.st_mtime_ns}")
    digest = zlib.crc32(os.fsencode("\n".join(sorted(stamps))))
    return f"{stoker.__version__}+{digest:08x}"
