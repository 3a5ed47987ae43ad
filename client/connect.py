"""Opening the client."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stoker.client.embedded import EmbeddedClient
from stoker.client.interface import Client
from stoker.errors import StokerError
from stoker.host.home import Home
from stoker.host.tenancy import ensure_not_served_elsewhere
from stoker.scheduler import service
from stoker.scheduler.settings import Settings
from stoker.state.store import open_store


def local_home() -> Home:
    if os.environ.get("STOKER_ENDPOINT"):
        raise StokerError(
            "STOKER_ENDPOINT is set, but this version of stoker cannot talk to a server. "
            "Unset it to use the service on this machine."
        )
    return Home.locate()


@asynccontextmanager
async def connect() -> AsyncIterator[Client]:
    home = local_home()
    settings = Settings(home)
    async with open_store(home, settings.config.database) as store:
        yield EmbeddedClient(store, settings)


async def stop_service() -> bool:
    """Opens no store, so that it works while that is damaged or out of reach."""
    home = local_home()
    ensure_not_served_elsewhere(home)
    return await service.stop(home)
