#!/usr/bin/env python3
"""Prints ftgen beside the best peer of each case, from the lines that resident.py wrote."""

import argparse
import json
import math
from pathlib import Path

from tables import Cells, Row, best, judge, micros, print_table, values

PEER_TOKENS = (1, 8, 64, 512, 4096)
BITS = {"int4_sym": 4.125, "nvfp4": 4.5, "mxfp4": 4.25, "fp8_block": 8.0, "bf16": 16.0}
# A peer that is further from the reference than its inputs' rounding explains does not count.
MOST_ERROR = {"bf16": 0.025, "fp8": 0.06}
NO_PEER: Row = {"engine": "-", "us": math.nan}


def floor_us(row: Row, card: Row) -> float:
    """The time of reading its distinct experts, or of its products."""
    hidden, inter, _, top_k = row["shape"]
    weights = 3 * hidden * inter
    reading = row["distinct"] * weights * BITS[row["format"]] / 8e3 / card["read_gbps"]
    return float(max(reading, 2 * row["tokens"] * top_k * weights / card[f"{row['inputs']}_tflops"] / 1e6))


def rivals(row: Row, peers: list[Row]) -> list[Row]:
    """With 4-bit weights, bf16 inputs are held against bf16 inputs. Elsewhere every peer counts."""
    is_strict = BITS[row["format"]] < 8 and row["inputs"] == "bf16"
    alike = [peer for peer in peers if all(peer[key] == row[key] for key in ("format", "shape", "routes", "tokens"))]
    return [peer for peer in alike if peer["inputs"] == "bf16" or not is_strict]


def wanted_lead(row: Row) -> float:
    if BITS[row["format"]] < 8:
        return 1.15 if row["inputs"] == "bf16" and row["tokens"] in (64, 512) else 1.0
    return 1.05 if row["inputs"] == "fp8" and row["tokens"] == 4096 else 1.0


def against_peers(rows: list[Row]) -> Cells:
    yield ["H x I", "routes", "format", "inputs", "tokens", "µs", "of the floor", "error", "best peer", "µs", "lead"]
    card = next(row for row in rows if "read_gbps" in row)
    timed = [row for row in rows if row["case"] == "time" and "us" in row and row["tokens"] in PEER_TOKENS]
    peers = [row for row in timed if row["engine"] != "ftgen" and row["rel_error"] <= MOST_ERROR[row["inputs"]]]
    for row in (row for row in timed if row["engine"] == "ftgen"):
        peer = min(rivals(row, peers), key=lambda peer: peer["us"], default=NO_PEER)
        labels = {key: row[key] for key in ("engine", "format", "shape", "inputs", "tokens")}
        cells = [f"{row['shape'][0]} x {row['shape'][1]}", row["routes"], row["format"], row["inputs"]]
        cells += [str(row["tokens"]), micros(row["us"]), f"{row['us'] / floor_us(row, card):.2f}x"]
        cells += [f"{best(rows, 'rel_error', case='check', **labels):.3f}", peer["engine"], micros(peer["us"])]
        yield [*cells, judge(peer["us"] / row["us"], wanted_lead(row))]


def plot(rows: list[Row], picture: Path) -> None:
    """ftgen's time against the batch, in which a bad switch from the decode kernels to the GEMM shows as a step."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    ours = [row for row in rows if "us" in row and (row["engine"], row["routes"]) == ("ftgen", "uniform")]
    ours.sort(key=lambda row: (row["format"], row["inputs"], row["tokens"]))
    shapes = sorted({tuple(row["shape"]) for row in ours})
    figure, panels = plt.subplots(1, len(shapes), figsize=(5 * len(shapes), 4), squeeze=False, layout="constrained")
    for panel, shape in zip(panels[0], shapes, strict=True):
        for fmt, inputs in dict.fromkeys((row["format"], row["inputs"]) for row in ours):
            tokens, us = (values(ours, key, shape=list(shape), format=fmt, inputs=inputs) for key in ("tokens", "us"))
            panel.loglog(tokens, us, marker=".", label=f"{fmt}, {inputs} inputs")
        panel.set(title=f"{shape[0]} x {shape[1]}", xlabel="tokens", ylabel="µs")
    panels[0][0].legend()
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=Path)
    parser.add_argument("--plot", type=Path, help="also draw ftgen's time from 1 to 4,096 tokens; needs matplotlib")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.lines.read_text().splitlines() if line.startswith('{"case"')]
    print_table(against_peers(rows))
    for row in rows:
        if "error" in row or "exit_code" in row:
            print("failed:", row)
        elif row.get("engine", "ftgen") != "ftgen" and not row["rel_error"] <= MOST_ERROR[row["inputs"]]:
            print("wrong:", row)
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
