#!/usr/bin/env python3
"""The speed and memory of llama-server with and without `ftgen exec`, on a card that is too small for the model.

It needs psutil, and PyTorch, with which it takes the rest of the card's memory.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
from pathlib import Path

import models
import psutil
import torch
from server import running

FLAGS = ["", "-ncmoe 9", "--cpu-moe", "--cpu-moe --load-mode none", "--cpu-moe --no-kv-offload"]


def peak_mib(process: psutil.Process) -> float:
    """The most host memory that it and its children have held."""
    statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in [process, *process.children()])
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) / 1024


def measure(command: list[str | Path], rounds: int) -> tuple[float, float, float]:
    """Tokens per second of a prompt of 512 and of decoding, and the peak."""
    prompts = [random.Random(seed).choices(range(3, models.QWEN3_30B.vocabulary), k=512) for seed in range(1 + rounds)]
    # A random model soon repeats itself, and would then never miss.
    sampling = dict(temperature=5, top_k=100, min_p=0, seed=0)
    requests = [dict(prompt=prompt, n_predict=64, ignore_eos=True, **sampling) for prompt in prompts]
    with running(command, os.environ) as server:
        # The first request warms the caches up.
        timings = [server.ask("completion", request)["timings"] for request in requests][1:]
        peak = peak_mib(psutil.Process(server.process.pid))
    prompt, decode = (statistics.median(own[f"{key}_per_second"] for own in timings) for key in ("prompt", "predicted"))
    return prompt, decode, peak


def empty_caches(scratch: str) -> list[str | Path]:
    """What goes before a command for a first run. NVRTC keeps its results in the driver's cache too."""
    return ["env", *(f"{name}={tempfile.mkdtemp(dir=scratch)}" for name in ("FTGEN_CACHE", "CUDA_CACHE_PATH"))]


def layers_served(report: Path) -> int:
    """`--fit` may leave ftgen no whole layer, and the row then compares stock with itself."""
    instances = json.loads(report.read_text())["instances"]
    return max((len(instance["gpu"]["layers"]) for instance in instances if instance["gpu"]), default=0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="llama-server, built with CUDA")
    parser.add_argument("--ftgen", default="target/release/ftgen")
    parser.add_argument("--threads", type=int, default=max(1, len(os.sched_getaffinity(0)) - 1))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", action="append", help="the server's, for one row; may be repeated")
    # CUDA and llama.cpp's margin take 1.6 GiB of this, and the model has 4.4.
    parser.add_argument("--free-mib", type=int, default=3400, help="what is left of the card")
    parser.add_argument("--first-run", action="store_true", help="ftgen compiles its kernels anew for each row")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (arguments.free_mib << 20), dtype=torch.uint8, device="cuda")
    print("| Flags | Layers served | Prompt of 512 | Decode | Peak host MiB |\n|---|--:|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        model = models.write(Path(scratch) / "model.gguf", models.QWEN3_30B, with_words=True)
        report = model.with_suffix(".json")
        # Or the system writes it back in the middle of a round.
        os.sync()
        for flags in arguments.flags or FLAGS:
            command = [arguments.server, "-m", model, "-c", "4096", "-t", str(arguments.threads), *flags.split()]
            wrapper = empty_caches(scratch) if arguments.first_run else []
            wrapper += [arguments.ftgen, "exec", "--ignore-profile", "--report", report, "--"]
            stock, ours = measure(command, arguments.rounds), measure([*wrapper, *command], arguments.rounds)
            cells = [f"{theirs:,.0f}, {own:,.0f}, {own / theirs:.2f}x" for theirs, own in zip(stock, ours, strict=True)]
            print(f"| {flags or 'None'} | {layers_served(report)} | {' | '.join(cells)} |", flush=True)
    del ballast


if __name__ == "__main__":
    main()
