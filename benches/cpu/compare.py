#!/usr/bin/env python3
"""Compares ftgen's CPU kernels with FreeToken, ggml, kt-kernel and the read ceiling. Needs Python 3.12 on x86-64.

The first run installs the peers, for which it needs pip, cmake and a C++ compiler. In each case every engine fills its
own cold weights, and then they take turns. All but one are stopped at any moment, so that none spins meanwhile.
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
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from install import install
from targets import GEOMETRIES, SUITES, Case, Result, goals

HERE = Path(__file__).resolve().parent
ENGINES = ("ftgen", "FreeToken", "ggml", "kt-kernel")


class Engine:
    """A process that speaks the protocol of steps.py. ftgen greets with its hardware, and answers with a whole case."""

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

    def turn(self, batch: int) -> Any:
        # FreeToken reads an expert again for each token, so a long prompt would only cost time.
        if self.process.poll() is not None or (self.name == "FreeToken" and batch > 64):
            return None
        self.process.send_signal(signal.SIGCONT)
        print(batch, file=self.process.stdin, flush=True)
        return json.loads(self.answer() or "null")


def commands(case: Case, args: argparse.Namespace) -> list[tuple[str, list[object]]]:
    geometry, batches = (",".join(map(str, numbers)) for numbers in (GEOMETRIES[case.geometry], case.batches))
    ftgen = [args.ftgen, "bench", "bw", "--kernels-only", "--paced", "--rounds", 1, "--format", case.format]
    ftgen += ["--geometry", geometry, "--batch", batches, "--threads", args.threads, "--footprint", args.footprint]
    arguments = [case.format, *GEOMETRIES[case.geometry], args.threads, args.footprint]
    layouts = ["mxfp4", "mxfp4_ds"] if case.format == "mxfp4" else [case.format]
    return [
        ("ftgen", ftgen + ["--isa", args.isa] * bool(args.isa)),
        *(("FreeToken", [sys.executable, HERE / "freetoken_peer.py", name, *arguments[1:]]) for name in layouts),
        ("kt-kernel", [sys.executable, HERE / "kt_peer.py", *arguments]),
        *(("ggml", [args.peers / "ggml_peer", *arguments, layout]) for layout in ("plain", "repacked")),
    ]


def measure(case: Case, args: argparse.Namespace) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        ftgen, *peers = (Engine(name, command, args.peers, stack) for name, command in commands(case, args))
        hardware, peers = ftgen.answer().strip(), [peer for peer in peers if peer.answer()]
        for batch in case.batches:
            ours, *theirs = zip(
                *([engine.turn(batch) for engine in (ftgen, *peers)] for _ in range(args.rounds)), strict=True
            )
            if not all(ours):
                sys.exit(f"ftgen failed on {case}")
            keys = ("step_us", "gbps", "ceiling_gbps")
            step_us, gbps, ceiling = (statistics.median(row[key] for row in ours) for key in keys)
            medians = [
                (statistics.median(turns), peer.name) for peer, turns in zip(peers, theirs, strict=True) if all(turns)
            ]
            # Of a peer's two layouts, the faster comes last and is kept.
            times = {"ftgen": step_us} | {name: micros for micros, name in sorted(medians, reverse=True)}
            yield Result(hardware, case.format, case.geometry, batch, times, gbps, ceiling)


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
    print(f"| format | geometry | batch | {' | '.join(ENGINES)} | ftgen's GB/s | ceiling | targets |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|---|")
    results: list[Result] = []
    met: list[bool] = []
    for case in cases:
        if results and time.monotonic() - start > args.seconds:
            print(f"| {case.format} | {case.geometry} | | | | | | | | not run: out of time |")
            continue
        print(f"{time.monotonic() - start:.1f} s: {case.format}, {case.geometry}", file=sys.stderr, flush=True)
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
    print(f"\n{results[0].hardware}. Microseconds per step, on {args.footprint} MiB; medians of {args.rounds} rounds.")
    print(f"{sum(met)} of {len(met)} targets met, in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
