"""Copies the head's checkpoint folder home, when it holds one whole save."""

import asyncio
import os
import stat
from collections.abc import Mapping
from time import monotonic

from stoker.backends.concurrency import in_thread
from stoker.backends.interface import BackendError
from stoker.backends.remote.home_copy import HomeCopy, version_of
from stoker.backends.remote.listing import (
    LISTING_SECONDS,
    MAX_LISTING_BYTES,
    Entry,
    Listing,
    fetch_files,
    list_here,
    make_folders_and_links,
    parse_listing,
)
from stoker.backends.remote.node import Rank
from stoker.backends.remote.shell import call, library, run_script
from stoker.backends.runner.records import Record, parse_record

_CLOCK_TICK = 0.02  # two writes this close may bear the same time
_KILLED = 137


async def save_checkpoint(head: Rank, settle: float) -> None:
    """Raises BackendError if a script that is still running never pauses between saves."""
    copy = HomeCopy(head.attempt.folders.checkpoint)
    began = monotonic()
    async with copy.held():
        saved = await in_thread(list_here, copy.path)
        while True:
            record, listing, interrupted, boot_id = await _look(head)
            ended = record.stopped or record.exit_code is not None
            if not record.runner or not listing.entries or (head.checkpoint_dir and not ended):
                return
            # A crash may have come in the middle of a save, and leaves no sign of when it came.
            restarted = not head.node.compute and record.runner.boot_id != boot_id
            if restarted and record.exit_code is None:
                return
            entries = _relocated(listing.entries, head.checkpoint)
            if _contents(entries) == _contents(saved):
                break
            if ended and _was_cut_short(record, listing, interrupted, saved, settle):
                return
            obstacle = _obstacle(record, listing, saved, settle, monotonic() - began)
            if obstacle is None:
                if await _copy(head, copy, listing, entries, saved):
                    break
                obstacle = "its files kept changing while they were being copied"
            if monotonic() - began > 2 * settle + 1:
                if record.stopped:
                    return
                raise BackendError(f"The checkpoint was not saved this time: {obstacle}.")
            await asyncio.sleep(min(settle / 8, max(0.02, (monotonic() - began) / 4)))
        if head.checkpoint_dir:
            version = version_of(await in_thread(list_here, copy.path))
            script = call("set", "--", version, f"{head.checkpoint}.synced") + 'echo "$1" >"$2"'
            await run_script(head.node.shell, script)


async def _look(head: Rank) -> tuple[Record, Listing, Listing, str]:
    """The record, the folder, what `stop` noted of it before each signal, and the boot id."""
    boundary = os.urandom(16).hex()
    script = (
        f"{library('files')}{call('set', '--', head.record, head.stem, head.checkpoint)}"
        f"cat /proc/sys/kernel/random/boot_id; printf {boundary}\n"
        f'cat -- "$1" 2>/dev/null; printf {boundary}\n'
        f'cat -- "$2.signalled" 2>/dev/null; printf {boundary}\n'
        'list_folder "$3"; list_writers "$3"'
    )
    output = await run_script(
        head.node.shell, script, quiet_for=LISTING_SECONDS, max_bytes=MAX_LISTING_BYTES
    )
    boot, text, noted, listed = output.split(boundary.encode())
    listing = await in_thread(parse_listing, listed)
    record = parse_record(text.decode(errors="replace"))
    return record, listing, parse_listing(noted), boot.decode(errors="replace").strip()


def _obstacle(
    record: Record, listing: Listing, saved: Mapping[str, Entry], settle: float, waited: float
) -> str | None:
    """Why the folder may not hold a whole save just now."""
    if listing.closed:
        return f"{listing.closed[0]!r} cannot be read"
    for path, entry in listing.entries.items():
        if entry.inode in listing.writing:
            return f"{path!r} is open for writing"
    if record.stopped or record.exit_code is not None:
        return None
    quiet = ((listing.now or 0) - _last_change(listing)) / 1e9
    # With nothing saved yet, only time shows how many files make a save.
    if quiet >= settle or (
        quiet >= _CLOCK_TICK
        and (saved or waited >= settle)
        and _is_one_burst(listing, saved, quiet)
    ):
        return None
    return f"its files never stayed unchanged for {settle:g} s"


def _was_cut_short(
    record: Record,
    listing: Listing,
    interrupted: Listing,
    saved: Mapping[str, Entry],
    settle: float,
) -> bool:
    """Whether the script, which has ended, may have died in the middle of a save."""
    if any(entry.inode in interrupted.writing for entry in listing.entries.values()):
        return True
    if record.exit_code is not None and record.exit_code < 128:
        return False
    changed = _last_change(listing)
    if record.first_event in ("stop", "vanished") and interrupted.signalled:
        if changed > interrupted.signalled[0] and record.exit_code not in (None, _KILLED):
            return False  # it answered TERM with a save
        before_kill = record.exit_code == _KILLED and len(interrupted.signalled) > 1
        quiet = (interrupted.signalled[1 if before_kill else 0] - changed) / 1e9
        return quiet < settle and not _is_one_burst(listing, saved, quiet)
    ended_at = record.ended_at or (listing.now or 0) / 1e9
    # Its shell died of a notice and a child went on to save, which it ended before any KILL.
    tolerated = 1 if record.first_event == "notice" else 0
    if record.stopped and changed / 1e9 > ended_at and len(interrupted.signalled) <= tolerated:
        return False
    return ended_at - changed / 1e9 < settle


def _last_change(listing: Listing) -> int:
    times = (e.ctime_ns for e in listing.entries.values() if e.inode not in listing.appending)
    return max(times, default=0)


def _is_one_burst(listing: Listing, saved: Mapping[str, Entry], quiet: float) -> bool:
    """All files were written together, and none is missing: a script that saves very often."""
    files = {path: entry for path, entry in listing.entries.items() if stat.S_ISREG(entry.mode)}
    if len(files) < sum(stat.S_ISREG(entry.mode) for entry in saved.values()):
        return False
    files = {path: entry for path, entry in files.items() if entry.inode not in listing.appending}
    # A file that was only restored is recent too, yet belongs to an earlier save.
    if any(path in saved and saved[path].content == files[path].content for path in files):
        return False
    times = [entry.ctime_ns for entry in files.values()] or [0]
    return 2 * (max(times) - min(times)) / 1e9 <= quiet


def _relocated(entries: Mapping[str, Entry], folder: str) -> dict[str, Entry]:
    """Links into the folder become relative, since the next attempt has it at another path."""
    moved = dict(entries)
    for path, entry in entries.items():
        if entry.target and entry.target.startswith(f"{folder}/"):
            target = os.path.relpath(entry.target, os.path.dirname(f"{folder}/{path}"))
            moved[path] = Entry(entry.mode, entry.size, entry.mtime_ns, target=target)
    return moved


def _contents(entries: Mapping[str, Entry]) -> dict[str, tuple[object, ...]]:
    return {path: entry.content for path, entry in entries.items()}


async def _copy(
    head: Rank,
    copy: HomeCopy,
    listing: Listing,
    entries: Mapping[str, Entry],
    saved: Mapping[str, Entry],
) -> bool:
    files = {path: entry for path, entry in entries.items() if stat.S_ISREG(entry.mode)}
    changed = {
        path: entry
        for path, entry in files.items()
        if path not in saved or saved[path].content != entry.content
    }

    def prepare() -> None:
        copy.new_draft()
        make_folders_and_links(copy.draft, entries)
        for path in files.keys() - changed.keys():
            os.link(copy.path / path, copy.draft / path)

    def steady(found: Listing) -> dict[str, Entry | None]:
        return {p: None if e.inode in listing.appending else e for p, e in found.entries.items()}

    await in_thread(prepare)
    shell = head.node.shell
    after = await fetch_files(shell, head.checkpoint, changed, copy.draft, listing.appending)
    if after is None or steady(after) != steady(listing):
        return False
    await in_thread(copy.adopt_draft)
    return True
