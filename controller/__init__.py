"""The job loop: one coroutine per claimed job."""
