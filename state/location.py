"""Naming a store in messages."""

import re


def without_password(url: str) -> str:
    return re.sub(r"(://[^:/]*):.*@", r"\1@", url).partition("?")[0]
