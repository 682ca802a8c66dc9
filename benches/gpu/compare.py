#!/usr/bin/env python3
"""Compares ftgen's GPU kernels with FreeToken, PyTorch and the hardware's floors, in one run on an H100.

Needs nvcc on the PATH, and Python 3.12 with:

    pip install torch==2.11.0 transformers==5.17.0 numpy ninja msgpack pyzmq einops
    pip install --no-deps freetoken==0.2.1 flashlib==0.4.0 apache-tvm-ffi==0.1.13.post3
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tables import GEOMETRIES, Results, Row, print_tables

HERE = Path(__file__).resolve().parent
PEER_FORMATS = ["nvfp4", "q4_k", "mxfp4", "bf16", "fp8_block"]
GEMM_FORMATS = ["bf16", "f16", "fp8_e4m3", "fp8_e5m2", "nvfp4", "q4_k"]
GEMM_FORMATS += [f"int{bits}_{kind}" for bits in (8, 4, 2) for kind in ("sym", "asym")]
OTHER_FORMATS = (
    "f32 f16 fp8_e4m3 fp8_e5m2 mxfp8 int2_sym int3_sym int4_sym int8_sym int2_asym int3_asym int4_asym int8_asym q1_0 "
    "q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q5_k q6_k tq1_0 tq2_0 iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s "
    "iq4_nl iq4_xs"
).split()

# A measurement: ftgen's arguments after `bench`, and the formats to give it.
Measurement = tuple[list[str], list[str]]


def measurements(counts: Path | None) -> dict[str, Measurement]:
    geometries = [word for geometry in GEOMETRIES for word in ("--geometry", ",".join(map(str, geometry)))]
    decode = "decode qwen3.6-35b-a3b --layers 8 --backend gpu,offload,hybrid,cpu --wait stream,spin --all-hits".split()
    return {
        "step.whole": (decode, ["nvfp4"]),
        "step.parts": (["step"], ["nvfp4"]),
        "layer.peers": (["layer", *geometries], PEER_FORMATS),
        "layer.others": (["layer", "--batch", "8", *geometries[2:4]], OTHER_FORMATS),
        "prefill.layer": (["prefill", "--case", "layer"], PEER_FORMATS),
        "prefill.gemm": (["prefill", "--mode", "full", *(["--counts", str(counts)] if counts else [])], GEMM_FORMATS),
        "prefill.stream": (["prefill", "--case", "stream"], ["nvfp4"]),
    }


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        print(f"{command} failed: {result.stderr[-1000:]}", file=sys.stderr, flush=True)
    return result.stdout


def lines_of(*command: object) -> list[Row]:
    return [json.loads(line) for line in output_of(*command).splitlines() if line.startswith("{")]


def floors() -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "floors")
        output_of("nvcc", "-O3", "-std=c++17", "-arch=sm_90a", HERE / "floors.cu", "-o", program, "-lcuda")
        return lines_of(program, "hbm", "handshake") if program.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["step", "layer", "prefill"], help="step, layer, prefill")
    parser.add_argument("--ftgen", default="target/release/ftgen")
    parser.add_argument("--counts", type=Path, help="real rows per expert for the grouped GEMM")
    parser.add_argument("--json", type=Path, help="keep the figures here; with --tables-only, read them")
    parser.add_argument("--tables-only", action="store_true")
    parser.add_argument("--compile-only", action="store_true", help="fill ftgen's kernel cache, on all cores")
    arguments = parser.parse_args()
    if arguments.tables_only:
        return print_tables(json.loads(arguments.json.read_text()))
    if arguments.counts:
        os.environ["COUNTS"] = str(arguments.counts)
    chosen = {
        name: row for name, row in measurements(arguments.counts).items() if name.startswith(tuple(arguments.suites))
    }

    def bench(words: list[str], formats: list[str]) -> str:
        return output_of(arguments.ftgen, "bench", *words, "--format", ",".join(formats), "--json")

    if arguments.compile_only:
        with ThreadPoolExecutor(len(chosen)) as pool:
            for words, formats in chosen.values():
                pool.submit(bench, words, formats)
        return

    results: Results = {}

    def keep(name: str, rows: list[Row]) -> None:
        results.setdefault(name, []).extend(rows)
        if arguments.json:
            arguments.json.write_text(json.dumps(results))

    layers = [f"layer/{name}/" for name in [*PEER_FORMATS, "mxfp4_ds"]]
    parts = {"step": ["step"], "layer": layers, "prefill": ["torch"]}
    if "layer" not in arguments.suites:
        parts["prefill"] += [f"{prefix}2048" for prefix in layers]
    for suite in arguments.suites:
        for name, (words, formats) in chosen.items():
            if name.startswith(suite):
                keep(name, json.loads(bench(words, formats) or '{"cases": []}')["cases"])
        keep("peers", lines_of(sys.executable, HERE / "freetoken_peer.py", *parts[suite]))
    keep("floors", floors())
    print_tables(results)


if __name__ == "__main__":
    main()
