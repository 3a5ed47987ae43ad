"""Switches a safeguard off in each Python process that has this folder on its PYTHONPATH."""

import os


def without_adoption() -> None:
    """A dead controller's jobs are taken up by no one."""
    from stoker.state import ownership

    async def adopt_nothing(*_: object) -> list[object]:
        return []

    vars(ownership)["adopt"] = adopt_nothing


def without_start_marker() -> None:
    """Each controller has markers of its own, so it cannot see what another has started."""
    from stoker.backends.local import backend

    vars(backend)["rank_name"] = lambda key, rank: f"{key}-{os.getpid()}.{rank}"


{"adoption": without_adoption, "start-marker": without_start_marker}[os.environ["CHAOS_WITHOUT"]]()
