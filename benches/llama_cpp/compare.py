#!/usr/bin/env python3
"""Tokens per second of llama.cpp with and without `ftgen exec`, in turns, on models with random weights.

Stock llama.cpp runs at each of its promising settings, and counts with the best.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import driver
import gguf
import models

MODELS = {"qwen3": models.QWEN3_30B, "gpt-oss": models.GPT_OSS_20B}
# (tokens in a batch, batches in a turn)
WORKLOADS = {"prompt of 512": (512, 1), "decode": (1, 48), "4 tokens a step": (4, 16)}
# Long enough for the last arm's threads to stop spinning.
PAUSE_SECONDS = 0.05
# A setting whose first timed round has less than this share of the best one's rate gets no more.
HOPELESS = 0.85


@dataclass
class Arm:
    """One way to run a model. `ftgen` has the options of `ftgen exec`, or is None for stock llama.cpp."""

    label: str
    settings: dict[str, float]
    ftgen: list[str] | None = None
    # An installation of ik_llama.cpp, to run in the place of llama.cpp.
    fork: Path | None = None
    rates: dict[str, list[float]] = field(default_factory=dict)
    # The share of the routes that looking ahead had guessed.
    recall: float | None = None


def cpu_arms(threads: int, fork: Path | None) -> list[Arm]:
    settings: dict[str, float] = {"threads": threads, "gpu_layers": 0}
    arms = [Arm("mapped", settings), Arm("not mapped", settings | {"mmap": 0})]
    if fork:
        arms += [Arm(f"ik, {way}", settings | {way: 1}, fork=fork) for way in ("repack", "merge")]
    return [*arms, Arm("ftgen", settings, [])]


def gpu_arms(model: Path, geometry: models.Geometry, threads: int, cached: float, shares: list[float]) -> list[Arm]:
    tensors = gguf.GGUFReader(model).tensors
    mib = sum(tensor.n_bytes for tensor in tensors if tensor.name.endswith("_exps.weight")) * cached / 2**20
    settings: dict[str, float] = {"threads": threads, "cpu_moe": 1}
    pinned = settings | {"mmap": 0}
    arms = [Arm(f"its cache, CPU share {share}", pinned | {"cache_mib": mib, "cpu_share": share}) for share in shares]
    slots = int(geometry.layers * geometry.experts * cached)
    return [*arms, Arm("--cpu-moe", pinned), Arm("ftgen", settings, ["--slots", str(slots)])]


def has_hope(arm: Arm, arms: list[Arm], workload: str) -> bool:
    alike = [other for other in arms if (other.ftgen, other.fork) == (arm.ftgen, arm.fork)]
    return arm.rates[workload][0] >= HOPELESS * max(other.rates[workload][0] for other in alike)


def measure(arms: list[Arm], model: Path, environment: dict[str, str], arguments: argparse.Namespace) -> None:
    running, report = [], model.with_suffix(".report")
    for arm in arms:
        program = driver.build(arm.fork or arguments.llama)
        start = [arguments.ftgen, "exec", "--ignore-profile", "--report", report]
        wrapper = [] if arm.ftgen is None else [*start, *arm.ftgen, "--"]
        running.append(driver.Driver(program, model, arm.settings, wrapper, environment))
    for process in running:
        process.ask("peak")
    for name, (batch, steps) in WORKLOADS.items():
        # The first round warms the caches up.
        timed = list(zip(arms, running, strict=True))
        for seed in range(1 + arguments.rounds):
            for arm, process in timed:
                time.sleep(PAUSE_SECONDS)
                seconds = process.ask(f"run {batch} {steps} {seed}")
                if seed:
                    arm.rates.setdefault(name, []).append(batch * steps / seconds)
            if seed == 1:
                timed = [(arm, process) for arm, process in timed if has_hope(arm, arms, name)]
    for process in running:
        process.close()
    ahead = (json.loads(report.read_text())["instances"][0]["gpu"] or {}).get("look_ahead")
    if ahead and ahead["routed"]:
        arms[-1].recall = ahead["recalled"] / ahead["routed"]


def summarize(case: str, arms: list[Arm]) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for name in WORKLOADS:
        rates = {arm.label: statistics.median(arm.rates[name]) for arm in arms}
        own = rates["ftgen"]
        for fork in dict.fromkeys(arm.fork for arm in arms):
            rate, label = max((rates[arm.label], arm.label) for arm in arms if (arm.ftgen, arm.fork) == (None, fork))
            print(f"| {case} | {name} | {rate:,.0f} ({label}) | {own:,.0f} | {own / rate:.2f}x |", flush=True)
        rows.append({"case": case, "workload": name, "rates": {arm.label: arm.rates[name] for arm in arms}})
    if arms[-1].recall is not None:
        print(f"| {case} | recall of the guesses | | {arms[-1].recall:.0%} | |", flush=True)
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="an installation of llama.cpp, built natively with shared libraries")
    parser.add_argument("--ik", type=Path, help="one of ik_llama.cpp, built likewise, as a second peer on the CPU")
    parser.add_argument("--ftgen", default="target/release/ftgen")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=max(1, len(os.sched_getaffinity(0)) - 1))
    parser.add_argument("--cached", nargs="*", type=float, default=[0.1, 0.25, 0.5, 0.9], help="none skips the GPU")
    parser.add_argument("--cpu-shares", nargs="+", type=float, default=[0, 0.25, 0.5, 0.75])
    parser.add_argument("--no-cpu", action="store_true", help="skip the cases without a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the models, 11 GB, for the next run")
    parser.add_argument("--json", type=Path)
    return parser.parse_args()


def main() -> None:
    arguments, rows = parse_arguments(), []
    print("| Case | Workload | The peer at its best | ftgen | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            model = (arguments.folder or Path(scratch)) / f"{name}.gguf"
            if not model.exists():
                models.write(model, MODELS[name])
                # Or the system writes it back in the middle of a round.
                os.sync()
            if not arguments.no_cpu:
                arms = cpu_arms(arguments.threads, arguments.ik)
                measure(arms, model, {**os.environ, "CUDA_VISIBLE_DEVICES": ""}, arguments)
                rows += summarize(f"{name}, CPU", arms)
            for cached in arguments.cached:
                arms = gpu_arms(model, MODELS[name], arguments.threads, cached, arguments.cpu_shares)
                measure(arms, model, dict(os.environ), arguments)
                rows += summarize(f"{name}, {cached:.0%} cached", arms)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
