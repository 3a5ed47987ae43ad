"""How a log's parts are written out, by the command line and the SDK alike."""

from stoker.client.records import LogNote, LogText

SAVED_LOGS = "~/sky_logs"


def with_rank(text: LogText) -> bytes:
    if text.rank is None or not text.data:
        return text.data
    prefix = f"(rank {text.rank}) ".encode()
    return b"".join(prefix + line + b"\n" for line in text.data.removesuffix(b"\n").split(b"\n"))


def note_line(note: LogNote) -> str:
    return f"[stoker] {note.text}"
