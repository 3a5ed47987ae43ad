"""Copies the head's checkpoint folder home, when it holds one whole save."""

import asyncio
import hashlib
import os
import stat
from collections.abc import Mapping
from time import monotonic

from stoker.backends.concurrency import in_thread
from stoker.backends.interface import Attempt, CheckpointRefusedError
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
from stoker.host.files import remove_tree

_CLOCK_TICK = 0.02  # two writes this close may bear the same time
_KILLED = 137
_WORTH_KEEPING = 2**22  # bytes; a kept file costs a process on the node and an fsync here

_SHARE = "set `checkpoint_dir` on the infra"


async def save_checkpoint(head: Rank, settle: float) -> str | None:
    """As `Backend.save_checkpoint`."""
    copy = HomeCopy(head.attempt.folders.checkpoint)
    async with copy.held():
        refusal = await _update(head, copy, settle)
        await in_thread(remove_tree, copy.partial)
    return refusal


async def abandon_copy(attempt: Attempt) -> str | None:
    """The machine is gone. Says so if a copy had been begun."""
    copy = HomeCopy(attempt.folders.checkpoint)
    if not copy.partial.exists():
        return None
    async with copy.held():
        await in_thread(remove_tree, copy.partial)
    return f"the machine was gone before the copy was complete. Save less, or {_SHARE}."


async def _update(head: Rank, copy: HomeCopy, settle: float) -> str | None:
    began = monotonic()
    saved = await in_thread(list_here, copy.path)
    while True:
        record, listing, interrupted, boot_id = await _look(head)
        ended = record.stopped or record.exit_code is not None
        if not record.runner or not listing.entries or (head.checkpoint_dir and not ended):
            return None
        entries = _relocated(listing.entries, head.checkpoint)
        is_saved = _contents(entries) == _contents(saved)
        # A crash may have come in the middle of a save, and leaves no sign of when it came.
        restarted = not head.node.compute and record.runner.boot_id != boot_id
        if restarted and record.exit_code is None:
            if is_saved:
                return None
            return (
                f"the machine restarted, and {_last_changed(listing)!r} may not have reached its "
                "disk. A shorter `checkpoint_interval` loses less."
            )
        if is_saved:
            break
        if ended and _was_cut_short(record, listing, interrupted, saved, settle):
            return _how_cut_short(listing, interrupted)
        obstacle = _obstacle(record, listing, saved, settle, monotonic() - began)
        obstacle = obstacle or await _copy(head, copy, listing, entries, saved)
        if obstacle is None:
            break
        if monotonic() - began > 2 * settle + 1:
            if record.stopped:
                return obstacle
            raise CheckpointRefusedError(obstacle)
        await asyncio.sleep(min(settle / 8, max(0.02, (monotonic() - began) / 4)))
    if head.checkpoint_dir:
        version = version_of(await in_thread(list_here, copy.path))
        script = call("set", "--", version, f"{head.checkpoint}.synced") + 'echo "$1" >"$2"'
        await run_script(head.node.shell, script)
    return None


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
    """Why the folder may not hold a whole save just now, and the fix."""
    if listing.closed:
        return f"{listing.closed[0]!r} cannot be read. Make it readable, or keep it elsewhere."
    if path := _open_file(listing, listing.writing):
        return f"{path!r} is open for writing. Close it after each save, or keep it elsewhere."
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
    return (
        f"{_last_changed(listing)!r} never stayed unchanged for {settle:g} s. "
        "Keep logs and metrics elsewhere, or lower `checkpoint_settle`."
    )


def _how_cut_short(listing: Listing, interrupted: Listing) -> str:
    if path := _open_file(listing, interrupted.writing):
        return (
            f"{path!r} was open for writing when the script was stopped. "
            "Save under a temporary name and rename it, and keep logs and metrics elsewhere."
        )
    return (
        f"the script was killed just after {_last_changed(listing)!r} changed, perhaps in the "
        "middle of a save. Trap TERM, finish the save and exit with a code below 128, "
        "and keep logs and metrics elsewhere."
    )


def _open_file(listing: Listing, writing: set[int]) -> str | None:
    return next((path for path, entry in listing.entries.items() if entry.inode in writing), None)


def _last_changed(listing: Listing) -> str:
    """A file rather than its folder, and a log only if there is nothing else."""

    def lateness(path: str) -> tuple[bool, bool, int]:
        entry = listing.entries[path]
        return entry.inode not in listing.appending, not stat.S_ISDIR(entry.mode), entry.ctime_ns

    return max(listing.entries, key=lateness)


def _was_cut_short(
    record: Record,
    listing: Listing,
    interrupted: Listing,
    saved: Mapping[str, Entry],
    settle: float,
) -> bool:
    """Whether the script, which has ended, may have died in the middle of a save."""
    if _open_file(listing, interrupted.writing):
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
) -> str | None:
    """Returns why the copy was not adopted, if it was not."""
    files = {path: entry for path, entry in entries.items() if stat.S_ISREG(entry.mode)}
    changed = {
        path: entry
        for path, entry in files.items()
        if path not in saved or saved[path].content != entry.content
    }
    # Oldest first, as those are the least likely to change before the next try.
    keep_at = {
        path: copy.partial / _fingerprint(head, path, entry)
        for path, entry in sorted(changed.items(), key=lambda item: item[1].ctime_ns)
        if entry.size >= _WORTH_KEEPING and entry.inode not in listing.appending
    }

    def prepare() -> None:
        copy.new_draft()
        make_folders_and_links(copy.draft, entries)
        for path in files.keys() - changed.keys():
            os.link(copy.path / path, copy.draft / path)
        copy.partial.mkdir(exist_ok=True)
        for stale in set(copy.partial.iterdir()) - set(keep_at.values()):
            stale.unlink()
        for path in [path for path, kept in keep_at.items() if kept.exists()]:
            os.link(keep_at.pop(path), copy.draft / path)
            del changed[path]

    def steady(found: Listing) -> dict[str, Entry | None]:
        return {p: None if e.inode in listing.appending else e for p, e in found.entries.items()}

    await in_thread(prepare)
    shell = head.node.shell
    after = await fetch_files(
        shell, head.checkpoint, changed, copy.draft, listing.appending, keep_at
    )
    if after is None or steady(after) != steady(listing):
        what = repr(_last_changed(after)) if after and after.entries else "its files"
        return f"{what} changed during the copy. Save less often, or {_SHARE}."
    await in_thread(copy.adopt_draft)
    return None


def _fingerprint(head: Rank, path: str, entry: Entry) -> str:
    """With the inode and the change time, since a script can set the modification time back."""
    return hashlib.sha256(ascii((head.name, path, entry)).encode()).hexdigest()
