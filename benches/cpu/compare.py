#!/usr/bin/env python3
"""Compares ftgen's CPU kernels with FreeToken, ggml, kt-kernel and the read ceiling. Needs Python 3.12 on x86-64.

The first run installs the peers, for which it needs pip, cmake and a C++ compiler. In each case every engine fills its
own cold weights, and then they take turns. All but one are stopped at any moment, so that none spins on another's cores.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from install import install
from targets import GEOMETRIES, SUITES, Case, Result, goals

HERE = Path(__file__).resolve().parent
ENGINES = ("ftgen", "FreeToken", "ggml", "kt-kernel")


class Peer:
    """A process that speaks the protocol of steps.py."""

    def __init__(self, name: str, command: list[object], folder: Path, stack: contextlib.ExitStack) -> None:
        self.name = name
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        paths = {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder / "lib")}
        environment = {**os.environ, **paths, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "OPENBLAS_NUM_THREADS": "1"}
        words, pipe = [str(word) for word in command], subprocess.PIPE
        self.process = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=self.log, text=True, env=environment)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def answer(self) -> str:
        """Its next line, after which it is stopped. Empty if it cannot run the case."""
        assert self.process.stdout is not None
        line = str(self.process.stdout.readline())
        if not line and self.process.wait():
            self.log.seek(0)
            print(f"{self.name} failed with status {self.process.returncode}: {self.log.read()[-1000:]}", flush=True)
        self.process.send_signal(signal.SIGSTOP)
        return line

    def turn(self, batch: int) -> float | None:
        # FreeToken reads an expert again for each token, so a long prompt would only cost time.
        if self.process.poll() is not None or (self.name == "FreeToken" and batch > 64):
            return None
        self.process.send_signal(signal.SIGCONT)
        print(batch, file=self.process.stdin, flush=True)
        line = self.answer()
        return float(line) if line else None


def run_ftgen(case: Case, args: argparse.Namespace, *extra: str) -> Any:
    geometry, batches = (",".join(map(str, numbers)) for numbers in (GEOMETRIES[case.geometry], case.batches))
    command = [args.ftgen, "bench", "bw", "--json", "--kernels-only", "--rounds", "1", "--format", case.format]
    command += ["--geometry", geometry, "--batch", batches, "--threads", str(args.threads), *extra]
    done = subprocess.run(command + ["--isa", args.isa] * bool(args.isa), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"ftgen failed on {case}: {done.stderr}")
    return json.loads(done.stdout)


def measure(case: Case, args: argparse.Namespace) -> list[Result]:
    arguments = [case.format, *GEOMETRIES[case.geometry], args.threads, args.footprint]
    commands: list[tuple[str, list[object]]] = [
        ("FreeToken", [sys.executable, HERE / "freetoken_peer.py", *arguments]),
        ("kt-kernel", [sys.executable, HERE / "kt_peer.py", *arguments]),
        *(("ggml", [args.peers / "ggml_peer", *arguments, layout]) for layout in ("plain", "repacked")),
    ]
    ours, theirs = defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        peers = [Peer(name, command, args.peers, stack) for name, command in commands]
        peers = [peer for peer in peers if peer.answer()]
        for _ in range(args.rounds):
            for row in run_ftgen(case, args, "--footprint", str(args.footprint))["cases"]:
                ours[row["batch"]].append(row)
            for batch, peer in ((batch, peer) for batch in case.batches for peer in peers):
                if (micros := peer.turn(batch)) is not None:
                    theirs[batch, peer].append(micros)

    def result(batch: int) -> Result:
        keys = ("step_us", "gbps", "ceiling_gbps")
        step_us, gbps, ceiling = (statistics.median(row[key] for row in ours[batch]) for key in keys)
        medians = [(statistics.median(theirs[batch, peer]), peer.name) for peer in peers if theirs[batch, peer]]
        # Of ggml's two layouts, the faster comes last and is kept.
        times = {name: micros for micros, name in sorted(medians, reverse=True)}
        return Result(case.format, case.geometry, batch, {"ftgen": step_us, **times}, gbps, ceiling)

    return [result(batch) for batch in case.batches]


def parse_arguments() -> argparse.Namespace:
    root = HERE.parent.parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=list(SUITES), default="server", help="one-thread compares AVX2 kernels")
    parser.add_argument("--formats", nargs="+", help="only the cases of these formats")
    parser.add_argument("--threads", type=int, help="default: all CPUs but one, which the peers' callers take")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--footprint", type=int, metavar="MIB", help="each engine's weights; default 4096, or 1024")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--ftgen", default=str(root / "target/release/ftgen"))
    parser.add_argument("--peers", type=Path, default=root / ".tools/cpu-peers", help="where the peers are installed")
    parser.add_argument("--march", default="native", help="the processor to build ggml for, such as sapphirerapids")
    parser.add_argument("--install-only", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    if sys.version_info[:2] != (3, 12):
        parser.error("the peers' wheels are for Python 3.12")
    if not (args.install_only or Path(args.ftgen).exists()):
        parser.error(f"{args.ftgen} does not exist; run `cargo build --release`")
    server = args.suite == "server"
    args.threads = args.threads or (max(len(os.sched_getaffinity(0)) - 1, 1) if server else 1)
    args.footprint = args.footprint or (4096 if server else 1024)
    args.isa, args.peers = None if server else "avx2", args.peers.resolve()
    return args


def main() -> None:
    args = parse_arguments()
    install(args.peers, args.march)
    if args.install_only:
        return
    start = time.monotonic()
    cases = [case for case in SUITES[args.suite] if case.format in (args.formats or [case.format])]
    if not cases:
        sys.exit("the suite has none of these formats")
    # This compiles every kernel into ftgen's cache, side by side.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        first, *_ = pool.map(lambda case: run_ftgen(case, args, "--compile-only"), cases)
    print(f"{first['hardware']['processor']}, {args.threads} thread(s), {args.footprint} MiB of weights.")
    print(f"Microseconds per step; medians of {args.rounds} rounds.\n")
    print(f"| format | geometry | batch | {' | '.join(ENGINES)} | ftgen's GB/s | ceiling | targets |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|---|")
    results: list[Result] = []
    met: list[bool] = []
    for case in cases:
        if time.monotonic() - start > args.seconds:
            print(f"| {case.format} | {case.geometry} | | | | | | | | not run: out of time |")
            continue
        for result in measure(case, args):
            reached = goals(args.suite, result, results)
            times = [f"{result.times[name]:.0f}" if name in result.times else "-" for name in ENGINES]
            cells = [result.format, result.geometry, result.batch, *times, f"{result.gbps:.1f}"]
            cells += [f"{result.ceiling_gbps:.1f}", "; ".join(map(str, reached))]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            results.append(result)
            met += [goal.met for goal in reached]
        if args.json:
            args.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    print(f"\n{sum(met)} of {len(met)} targets met, in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
