"""Who is calling."""

import os
import pwd
import zlib

from msgspec import Struct


class User(Struct, frozen=True):
    name: str
    hash: str

    @classmethod
    def current(cls) -> "User":
        """SkyPilot's variables win, so that people who share an account keep their jobs apart."""
        name = os.environ.get("SKYPILOT_USER") or _account_name()
        digest = f"{zlib.crc32(os.fsencode(name)):08x}"
        return cls(name, os.environ.get("SKYPILOT_USER_ID") or digest)


def _account_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # containers often run under a uid that has no entry
        return str(os.getuid())
