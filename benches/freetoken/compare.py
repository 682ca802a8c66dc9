#!/usr/bin/env python3
"""Tokens per second of FreeToken's whole engine with and without `ftgen exec`, with a quarter of the experts cached.

FreeToken runs at each of its promising settings, and counts with the best. The Python needs freetoken and ftgen.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import random_model
import torch


def run(model: Path, settings: dict[str, object], wrapper: list[str]) -> Any:
    output, settings = model / "arm.pt", {"moe_cache_rate": 0.25, "moe_prefill_hit_d2d": True} | settings
    command = [*wrapper, sys.executable, str(Path(__file__).with_name("arm.py")), str(model), json.dumps(settings)]
    subprocess.run([*command, output], check=True, stdout=sys.stderr)
    return torch.load(output)


def describe(result: dict[str, Any]) -> str:
    hits = "" if result["hits"] is None else f", {result['hits']:.0%} hits"
    return f"{statistics.median(result['rates']):,.0f}{hits}"


def summarize(kind: str, ours: Any, stock: dict[str, Any]) -> None:
    for workload, own in ours["results"].items():
        rates = {label: statistics.median(arm["results"][workload]["rates"]) for label, arm in stock.items()}
        best = max(rates, key=lambda label: rates[label])
        theirs, ratio = describe(stock[best]["results"][workload]), statistics.median(own["rates"]) / rates[best]
        print(f"| {kind} | {workload} | {theirs} ({best}) | {describe(own)} | {ratio:.2f}x |", flush=True)
    # A route that tips the other way changes a token's logits by far more than rounding does, in either engine.
    reference = stock["offload"]["logits"]
    for label, arm in ({"ftgen": ours} | stock).items():
        errors = (arm["logits"] - reference).norm(dim=1) / reference.norm(dim=1)
        print(f"{kind}, {label}: logits differ from offload's by {errors.median():.1e} (median)", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ftgen", default="target/release/ftgen")
    parser.add_argument("--formats", nargs="+", choices=random_model.QUANTIZATIONS, default=["nvfp4", "fp8"])
    parser.add_argument("--fetches", nargs="*", type=int, default=[1, 2, 3, 16], help="its hybrid's fetches a step")
    parser.add_argument("--folder", type=Path, help="keeps the models, 12 GB, for the next run")
    arguments = parser.parse_args()
    arms: dict[str, dict[str, object]] = {"offload": {"moe_strategy": "offload"}}
    for count in arguments.fetches:
        arms[f"hybrid, {count} fetched"] = {"moe_strategy": "hybrid", "moe_hybrid_max_fetch": count}
    print("| Format | Workload | FreeToken at its best | ftgen | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in arguments.formats:
            model = (arguments.folder or Path(scratch)) / kind
            if not model.exists():
                random_model.write(model, kind, random_model.Geometry())
            ours = run(model, {}, [arguments.ftgen, "exec", "--ignore-profile", "--"])
            summarize(kind, ours, {label: run(model, settings, []) for label, settings in arms.items()})


if __name__ == "__main__":
    main()
