"""Reads what nvidia-smi says of a machine's GPUs."""

from stoker.backends.inventory import Gpu

_CSV = "--format=csv,noheader,nounits"
LIST_GPUS = ("nvidia-smi", "--query-gpu=index,uuid,name,memory.total", _CSV)
LIST_BUSY_GPUS = ("nvidia-smi", "--query-compute-apps=gpu_uuid", _CSV)


def parse_gpus(listing: str, busy: str = "", visible: str | None = None) -> tuple[Gpu, ...]:
    """From the output of LIST_GPUS and LIST_BUSY_GPUS; warnings among the rows are skipped.

    `visible` is a CUDA_VISIBLE_DEVICES to keep to: indices, or the beginnings of UUIDs.
    """
    busy_uuids = set(busy.split())
    wanted = None if visible is None else [word.strip() for word in visible.split(",")]
    gpus = []
    for line in listing.splitlines():
        fields = [field.strip() for field in line.split(",")]
        if len(fields) < 4 or not fields[0].isdecimal():
            continue
        index, uuid, *name, mebibytes = fields
        if wanted is None or any(
            word == index or (word.startswith("GPU-") and uuid.startswith(word)) for word in wanted
        ):
            # Memory is `[N/A]` where the GPU shares the machine's.
            memory_gb = round(int(mebibytes) / 1024, 1) if mebibytes.isdecimal() else None
            gpus.append(Gpu(int(index), ", ".join(name), memory_gb, uuid in busy_uuids))
    return tuple(gpus)
