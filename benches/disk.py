#!/usr/bin/env python3
"""Decoding with a quarter of the experts in RAM: ftgen's cache beside a mapped file, under one limit of memory.

It needs fio, and a cgroup whose memory limit it may set. A packed file runs in `ftgen bench decode`, a GGUF file in
llama.cpp.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent / "llama_cpp"))

import driver

Command = Sequence[str | Path]


def output_of(command: Command) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def limit_memory(cgroup: Path, limit: int) -> Command:
    """Returns what goes before a command to run it there."""
    version_1 = cgroup / "memory.limit_in_bytes"
    (version_1 if version_1.exists() else cgroup / "memory.max").write_text(str(limit))
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]


def forget_pages(path: Path) -> None:
    """Pages that are cached already would not count against the limit."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(path: Path, record_bytes: int) -> float:
    """GB/s of direct reads of whole records at random places, with many under way."""
    job = f"--name=records --readonly --rw=randread --direct=1 --bs={record_bytes} --runtime=4 --time_based"
    engine = "--ioengine=io_uring --iodepth=16 --fixedbufs"
    # Huge pages make fewer and larger requests, which can double the rate.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    with path.open("rb") as file:
        # fio gives colons in a name a meaning of their own.
        command = ["fio", *job.split(), *engine.split(), "--output-format=json", "--filename=/dev/stdin"]
        report = json.loads(
            subprocess.run(command, stdin=file, stdout=subprocess.PIPE, env=environment, check=True).stdout
        )
    return float(report["jobs"][0]["read"]["bw_bytes"]) / 1e9


def run_packed(arguments: argparse.Namespace, limited: Command, budget: int | None) -> dict[str, float]:
    command = [*limited, arguments.ftgen, "bench", "decode", arguments.model, "--backend", "cpu", "--json"]
    # A budget that holds everything leaves the file mapped.
    command += ["--tokens", str(arguments.tokens), "--host-bytes", f"{budget or 1 << 50}B"]
    case = output_of(command + (["--trace", arguments.trace] if arguments.trace else []))["cases"][0]
    return {name: case[name] for name in ("tokens_per_s", "hit_rate", "disk_gbps") if case[name] is not None}


def run_llama(arguments: argparse.Namespace, limited: Command, budget: int | None) -> dict[str, float]:
    wrapper = [arguments.ftgen, "exec", "--host-bytes", f"{budget}B", "--packed-copy", arguments.packed_copy, "--"]
    settings = {"threads": len(os.sched_getaffinity(0)), "gpu_layers": 0}
    program = driver.build(arguments.llama)
    process = driver.Driver(program, arguments.model, settings, [*limited, *(wrapper if budget else [])])
    process.ask(f"run 1 {arguments.tokens // 3} 0")
    seconds = process.ask(f"run 1 {arguments.tokens} 1")
    process.close()
    return {"tokens_per_s": arguments.tokens / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a packed file, or with --llama a GGUF file")
    parser.add_argument("--cgroup", type=Path, required=True, help="the folder of a cgroup for this alone")
    parser.add_argument("--llama", type=Path, help="an installation of llama.cpp that does not repack its weights")
    parser.add_argument("--packed-copy", type=Path, default=Path("packed-experts"))
    parser.add_argument("--trace", type=Path, help="the routes for a packed file")
    parser.add_argument("--ftgen", default="target/release/ftgen")
    parser.add_argument("--other-mib", type=int, default=128, help="memory beside the experts")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    model = output_of([arguments.ftgen, "inspect", arguments.model, "--json"])
    budget, record_bytes = model["total_bytes"] // 4, model["layers"][0]["expert_bytes"]
    limited = limit_memory(arguments.cgroup, budget + (arguments.other_mib << 20))
    run: Callable[..., dict[str, float]] = run_llama if arguments.llama else run_packed
    # The kernels are compiled and the copy is written without the limit.
    run(argparse.Namespace(**vars(arguments) | {"tokens": 3}), [], budget)
    figures: dict[str, list[float]] = {}
    for _ in range(arguments.rounds):
        figures.setdefault("the disk's GB/s", []).append(disk_rate(arguments.model, record_bytes))
        for arm, own in ("mapped", None), ("ftgen", budget):
            forget_pages(arguments.model)
            for name, figure in run(arguments, limited, own).items():
                figures.setdefault(f"{arm}, {name}", []).append(figure)
    for name, values in figures.items():
        print(f"{name:24}{statistics.median(values):8.3f}   from {min(values):.3f} to {max(values):.3f}")


if __name__ == "__main__":
    main()
