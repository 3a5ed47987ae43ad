"""The shapes of a cluster's nodes, and how a pod asks for one kind of GPU. No I/O."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from stoker.backends.inventory import Gpu, Host
from stoker.backends.kubernetes.objects import ClusterNode
from stoker.spec.resources import Accelerator

NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"

_GKE = "cloud.google.com/gke-accelerator"
_GKE_NAMES = {"h100": ("nvidia-h100-80gb", "nvidia-h100-mega-80gb"), "h200": ("nvidia-h200-141gb",)}
# These hold the model's short name in lower case, so a value can be guessed for a node to come.
_SHORT_LABELS = (
    "skypilot.co/accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)
_NAME_LABELS = (
    *("nvidia.com/gpu.product", _GKE, *_SHORT_LABELS),
    *("gpu.nvidia.com/class", "amd.com/gpu.product-name"),
)
_MEBIBYTE_LABELS = ("nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory")
_SUFFIXES: dict[str, float] = {
    "": 1,
    "m": 1e-3,
    **{letter: 1000 ** (power + 1) for power, letter in enumerate("kMGTPE")},
    **{f"{letter}i": 1024 ** (power + 1) for power, letter in enumerate("KMGTPE")},
}


class Shape(Struct, frozen=True):
    cpus: float
    memory_gb: float
    gpus: int = 0
    gpu_resource: str = NVIDIA
    gpu_label: str | None = None
    gpu_name: str = ""
    gpu_memory_gb: float | None = None
    problem: str | None = None


def shape_of(node: ClusterNode, own_label: str | None) -> Shape:
    has, labels = node.status.allocatable, node.metadata.labels
    cpus, memory = _quantity(has.get("cpu")), round(_quantity(has.get("memory")) / 2**30, 1)
    is_ready = any((c.type, c.status) == ("Ready", "True") for c in node.status.conditions)
    problem = "not ready" if not is_ready else "cordoned" if node.spec.unschedulable else None
    resource = AMD if _quantity(has.get(AMD)) else NVIDIA
    if not (gpus := int(_quantity(has.get(resource)))):
        return Shape(cpus, memory, problem=problem)
    label = next((each for each in (own_label, *_NAME_LABELS) if each in labels), None)
    sizes = (labels.get(each, "") for each in _MEBIBYTE_LABELS)
    gpu_memory = next((round(int(size) / 1024, 1) for size in sizes if size.isdecimal()), None)
    name = labels[label] if label else ""
    return Shape(cpus, memory, gpus, resource, label, name, gpu_memory, problem)


def hosts_of(shapes: dict[str, Shape]) -> tuple[Host, ...]:
    """One for each shape, named after its first node. Usable and numerous ones come first."""
    counts = Counter(shapes.values())
    names = {shape: name for name, shape in sorted(shapes.items(), reverse=True)}
    hosts = []
    for shape in sorted(counts, key=lambda s: (bool(s.problem), -counts[s], names[s])):
        gpus = tuple(Gpu(n, shape.gpu_name, shape.gpu_memory_gb) for n in range(shape.gpus))
        sizes = (shape.cpus, shape.memory_gb, gpus)
        hosts.append(Host(names[shape], *sizes, count=counts[shape], problem=shape.problem))
    return tuple(hosts)


def gpu_terms(
    wanted: Accelerator, gpu_name: str | None, shapes: Sequence[Shape], own_label: str | None
) -> list[list[dict[str, Any]]]:
    """Alternative sets of node requirements, any of which means the wanted GPU."""
    typed = re.sub(r"[^A-Za-z0-9.]+", "-", wanted.name or "").strip("-.")
    short = typed.lower()
    if short == "gpu":
        return []
    if gpu_name:
        seen = {s.gpu_label for s in shapes if s.gpu_name == gpu_name and s.gpu_label}
        labels = sorted(seen) or filter(None, (own_label, *_NAME_LABELS))
        return [[_needs(label, "In", gpu_name)] for label in labels]
    if size := wanted.memory_gb:
        low, high = (str(int(size.value * 1024 * factor)) for factor in (0.9, 1.1))
        bounds = [("Gt", low)] if size.at_least else [("Gt", low), ("Lt", high)]
        return [[_needs(label, *bound) for bound in bounds] for label in _MEBIBYTE_LABELS]
    gke = _GKE_NAMES.get(short, (f"nvidia-{short}", f"nvidia-tesla-{short}"))
    if own_label:
        # `nvidia.com/gpu.product` mixes cases, as in `Tesla-T4`.
        spellings = dict.fromkeys((short, short.upper(), typed))
        return [[_needs(own_label, "In", *(gke if own_label == _GKE else spellings))]]
    return [[_needs(_GKE, "In", *gke)], *([_needs(label, "In", short)] for label in _SHORT_LABELS)]


def _needs(label: str, operator: str, *values: str) -> dict[str, Any]:
    return {"key": label, "operator": operator, "values": list(values)}


def _quantity(text: str | None) -> float:
    number, suffix = re.findall(r"^(.*?)([A-Za-z]*)$", text or "0")[0]
    return float(number) * _SUFFIXES[suffix]
