"""Measure an installed copy of this checkout."""

import argparse
import os
import platform
import tempfile
from pathlib import Path

from bench import adoption, local
from bench.rig import install

MEASURES = {
    "drain": local.drain,
    "commands": local.commands,
    "latency": local.latency,
    "idle": local.idle,
    "adoption": adoption.adoption,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; by default all")
    parser.add_argument(
        "--bin", type=Path, help="the bin folder of a copy that is installed already"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - MEASURES.keys():
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory(prefix="stoker-bench-") as folder:
        bin_folder = arguments.bin or install(Path(folder))
        load = os.getloadavg()[0]
        print(f"{os.cpu_count()} cores, load {load:.1f}, Python {platform.python_version()}")
        for name in arguments.measures or MEASURES:
            MEASURES[name](bin_folder.absolute())


main()
