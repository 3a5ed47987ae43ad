"""Opening the client."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stoker.client.embedded import EmbeddedClient
from stoker.client.interface import Client
from stoker.errors import StokerError
from stoker.host.home import Home
from stoker.scheduler.settings import Settings
from stoker.state.store import open_store


@asynccontextmanager
async def connect() -> AsyncIterator[Client]:
    if os.environ.get("STOKER_ENDPOINT"):
        raise StokerError(
            "STOKER_ENDPOINT is set, but this version of stoker cannot talk to a server. "
            "Unset it to use the service on this machine."
        )
    home = Home.locate()
    settings = Settings(home)
    async with open_store(home, settings.config.database) as store:
        yield EmbeddedClient(store, settings)
