#!/usr/bin/env python3
"""Tokens per second of FreeToken or vLLM with and without `ftgen exec`, with a quarter of the experts on the GPU.

The engine runs at each of its promising settings, in turns, and counts with the best. The Python needs it and ftgen.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import random_model
import torch

CACHED = 0.25
# (what, sequences, tokens of each)
WORKLOADS = {
    "decode, batch 1": ("decode", 1, 96),
    "decode, batch 8": ("decode", 8, 32),
    "prompt of 4,096": ("prompt", 1, 4096),
}
# A setting that warms up at less than this share of the second best one's rate is not timed further. The best is no
# yardstick, since one stall in the shorter of a turn's two runs inflates its rate.
HOPELESS = 0.6


class Arm:
    """A process that is stopped between its turns, since an idle engine's threads may spin."""

    def __init__(self, engine: str, model: Path, settings: dict[str, Any], wrapper: list[str]) -> None:
        script = Path(__file__).with_name(f"{engine}_arm.py")
        command = [*wrapper, sys.executable, str(script), str(model), json.dumps(settings)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)

    def ask(self, *request: object) -> Any:
        assert self._process.stdout
        os.killpg(self._process.pid, signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self._process.args!r} has failed")
        os.killpg(self._process.pid, signal.SIGSTOP)
        return json.loads(answer)

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def stock_settings(arguments: argparse.Namespace, model: Path) -> dict[str, dict[str, Any]]:
    if arguments.engine == "vllm":
        gib = sum(file.stat().st_size for file in model.glob("*.safetensors")) * (1 - CACHED) / 2**30
        in_place = {"cpu_offload_gb": gib, "cpu_offload_params": ["experts"]}
        copied = {"offload_group_size": 4, "offload_num_in_group": 3, "offload_params": ["experts"]}
        return {"read in place": in_place, "copied ahead": copied}
    cache: dict[str, Any] = {"moe_cache_rate": CACHED, "moe_prefill_hit_d2d": True}
    if arguments.layers * CACHED < 2:
        # It needs room for a whole layer, and for two to overlap a prompt's copies.
        cache = {"moe_cache_rate": 1.0, "moe_prefill_overlap": False}
    arms = {"offload": cache | {"moe_strategy": "offload"}}
    # With its own choice of threads, too few cores are left for its pool to spin.
    hybrid = cache | {"moe_strategy": "hybrid", "moe_cpu_threads": max(1, len(os.sched_getaffinity(0)) - 3)}
    for count in arguments.fetches:
        arms[f"hybrid, {count} fetched"] = hybrid | {"moe_hybrid_max_fetch": count}
    return arms


def compare_logits(kind: str, arms: dict[str, Arm]) -> None:
    """A route that tips the other way changes a token's logits by far more than rounding does, in either engine.

    With --layers 1 none can.
    """
    logits = {label: torch.tensor(arm.ask("logits", 1, 64, 0)["logits"]) for label, arm in arms.items()}
    first = next(iter(logits))
    for label, own in logits.items():
        errors = (own - logits[first]).norm(dim=1) / logits[first].norm(dim=1)
        print(f"{kind}, {label}: logits differ from {first}'s by {errors.median():.1e}, at most {errors.max():.1e}")


def describe(turns: list[Any]) -> str:
    hits = "" if turns[0]["hits"] is None else f", {statistics.mean(turn['hits'] for turn in turns):.0%} hits"
    recall = "" if turns[-1]["recall"] is None else f", {turns[-1]['recall']:.0%} recall"
    return f"{rate(turns):,.0f}{hits}{recall}"


def rate(turns: list[Any]) -> Any:
    return statistics.median(turn["rate"] for turn in turns)


def compare_speed(kind: str, arms: dict[str, Arm], rounds: int) -> None:
    for name, workload in WORKLOADS.items():
        # The first turn may compile kernels.
        for arm in arms.values():
            arm.ask(*workload, 1)
        warm = {label: arm.ask(*workload, 2)["rate"] for label, arm in arms.items()}
        least = HOPELESS * sorted(rate for label, rate in warm.items() if label != "ftgen")[-2:][0]
        turns: dict[str, list[Any]] = {label: [] for label in arms if label == "ftgen" or warm[label] >= least}
        for seed in range(3, 3 + rounds):
            for label, own in turns.items():
                own.append(arms[label].ask(*workload, seed))
        ours = turns.pop("ftgen")
        best = max(turns, key=lambda label: rate(turns[label]))
        cells = [
            kind,
            name,
            f"{describe(turns[best])} ({best})",
            describe(ours),
            f"{rate(ours) / rate(turns[best]):.2f}x",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        print({label: round(rate) for label, rate in warm.items()}, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["freetoken", "vllm"])
    parser.add_argument("--ftgen", default="target/release/ftgen")
    parser.add_argument("--formats", nargs="+", choices=random_model.QUANTIZATIONS, default=["nvfp4", "fp8"])
    parser.add_argument("--fetches", nargs="*", type=int, default=[2, 3, 16, 24], help="of FreeToken's hybrid steps")
    parser.add_argument("--settings", type=json.loads, default={}, help="more of the engine's, in JSON, for all arms")
    parser.add_argument("--layers", type=int, default=random_model.Geometry.layers)
    parser.add_argument("--rounds", type=int, default=5, help="0 compares the logits alone")
    parser.add_argument("--folder", type=Path, help="keeps the models, 12 GB, for the next run")
    arguments = parser.parse_args()
    size = random_model.Geometry(layers=arguments.layers, shared_expert=arguments.engine == "freetoken")
    slots = str(int(size.layers * size.experts * CACHED))
    print("| Format | Workload | The engine at its best | ftgen | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in arguments.formats:
            model = (arguments.folder or Path(scratch)) / f"{arguments.engine}-{kind}-{size.layers}"
            if not model.exists():
                random_model.write(model, kind, size)
            arms = {
                label: Arm(arguments.engine, model, settings | arguments.settings, [])
                for label, settings in stock_settings(arguments, model).items()
            }
            wrapper = [arguments.ftgen, "exec", "--ignore-profile", "--slots", slots, "--"]
            arms["ftgen"] = Arm(arguments.engine, model, arguments.settings, wrapper)
            try:
                compare_logits(kind, arms)
                if arguments.rounds:
                    compare_speed(kind, arms, arguments.rounds)
            finally:
                for arm in arms.values():
                    arm.kill()


if __name__ == "__main__":
    main()
