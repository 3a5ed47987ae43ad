"""Waiting on conditions. Each returns the first true value, or fails saying what it awaited."""

import asyncio
import inspect
import time

PATIENCE = 60


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """`what` may be a function, to describe how things stand at the time of failure."""
    for pause in _pauses(what, timeout):
        if value := condition():
            return value
        time.sleep(pause)
    return None


async def until(condition, what="the condition", timeout=PATIENCE):
    for pause in _pauses(what, timeout):
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        await asyncio.sleep(pause)
    return None


def _pauses(what, timeout):
    deadline, pause = time.monotonic() + timeout, 0.005
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, 0.1)
    raise AssertionError(f"timed out waiting for {what() if callable(what) else what}")
