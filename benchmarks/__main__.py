"""Time fakedet against the usual baseline for each task, with a cold cache."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import commands, explainers, grid, methods, remote, scoring
from fakedet.data.readers.sources import list_source
from fakedet.utils import console

BENCHMARKS: dict[str, Callable[..., None]] = {
    "grid": grid.benchmark_sweep,
    "lime-siglip": partial(explainers.benchmark_lime, model="siglip", shot_counts=range(5)),
    "lime-probe": partial(explainers.benchmark_lime, model="probe", shot_counts=["all"]),
    "occlusion": explainers.benchmark_occlusion,
    "near-free": explainers.benchmark_near_free,
    "methods": methods.benchmark_methods,
    "scoring": scoring.benchmark_scoring,
    "precision": scoring.benchmark_precision,
    "remote": remote.benchmark_remote,
    "first-steps": commands.benchmark_first_steps,
    "scaling": commands.benchmark_scaling,
}
BRIEF_ARGUMENTS: dict[str, dict[str, Any]] = {
    "grid": {"baseline_step": 4},
    "lime-siglip": {"brief": True},
    "lime-probe": {"brief": True},
    "scoring": {"image_count": 600},
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train and test splits")
    parser.add_argument(
        "--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="default: all"
    )
    parser.add_argument(
        "--brief",
        action="store_true",
        help="grid runs its baseline on 10 of 40 images; LIME times one image, with no reference; "
        "scoring uses 600 images",
    )
    options = parser.parse_args()
    data = list_source(str(options.data)).source
    console.print_result(
        f"{os.cpu_count()} cores, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    )
    for name in options.only:
        arguments = BRIEF_ARGUMENTS.get(name, {}) if options.brief else {}
        BENCHMARKS[name](data, **arguments)


if __name__ == "__main__":
    main()
