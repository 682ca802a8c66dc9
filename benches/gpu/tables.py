"""The GPU comparison's figures beside their targets, as Markdown."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

Row = dict[str, Any]
Results = dict[str, list[Row]]
Cells = Iterator[list[str]]

GEOMETRIES = [[2048, 512, 256, 8], [3072, 1536, 128, 8], [2880, 2880, 32, 4]]
FLOAT_FORMATS = ("bf16", "fp8_block")
PREFILL_TARGETS = {"bf16": 1.4, "fp8_block": 1.0, "nvfp4": 1.7, "mxfp4": 3.0, "q4_k": 3.0}


def values(rows: Iterable[Row], member: str, **labels: object) -> list[float]:
    return [row[member] for row in rows if member in row and all(row.get(k) == v for k, v in labels.items())]


def best(rows: Iterable[Row], member: str = "us", **labels: object) -> float:
    return min(values(rows, member, **labels), default=math.nan)


def judge(ratio: float, target: float) -> str:
    """A figure that is short of its target is in bold."""
    return "-" if math.isnan(ratio) else f"{ratio:.2f}x" if ratio >= target else f"**{ratio:.2f}x**"


def micros(us: float) -> str:
    return "-" if math.isnan(us) else f"{us:.1f}" if us < 100 else f"{us:.0f}"


def resident(results: Results) -> Cells:
    """Each side draws its own routes, so the ratio is that of the rates over the distinct experts."""
    yield ["format", "H x I", "target", *(f"batch {batch}: µs, FreeToken's, ratio" for batch in (1, 8, 64))]
    ours = results["layer.peers"]
    for name in dict.fromkeys(row["format"] for row in ours):
        target = 1.0 if name in FLOAT_FORMATS else 1.5
        for geometry in GEOMETRIES:
            cells = [name, f"{geometry[0]} x {geometry[1]}", f"{target}x"]
            for batch in (1, 8, 64):
                own = {"format": name, "hidden": geometry[0], "batch": batch}
                other = {"case": "layer", "format": name, "shape": geometry, "tokens": batch}
                lead = best(ours, "gbps", **own) / max(values(results["peers"], "gbps", **other), default=math.nan)
                times = [best(ours, "step_us", **own), best(results["peers"], "us", **other)]
                cells.append(", ".join([*map(micros, times), judge(lead, target)]))
            yield cells


def other_formats(results: Results) -> Cells:
    ceiling = max(values(results.get("floors", []), "gbps", case="hbm_read"), default=math.nan)
    yield [f"share of the HBM's {ceiling:.0f} GB/s at batch 8; target 55%", "formats"]
    shares = {row["format"]: row["gbps"] / ceiling for row in results["layer.others"]}
    for label, low, high in (("75% and more", 0.75, 9.0), ("55 to 75%", 0.55, 0.75), ("**under 55%**", 0.0, 0.55)):
        yield [label, ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if low <= share < high) or "-"]


def whole_step(results: Results) -> Cells:
    yield ["NVFP4 2048 x 512, batch 1", "µs", "FreeToken's best", "ratio", "target"]
    peers = [row for row in results["peers"] if row["case"] == "step"]
    for label, backend, variant, mode, target in [
        ("hybrid, 25% cached", "hybrid", "", "hybrid", 1.4),
        ("hybrid, 25% cached, spinning", "hybrid", "spin wait", "hybrid", 1.4),
        ("hybrid, all cached", "hybrid", "all hits", "hybrid_all_hits", 1.8),
        ("hybrid, all cached, spinning", "hybrid", "spin wait, all hits", "hybrid_all_hits", 1.8),
        ("offload, 25% cached", "offload", "", "offload", 0),
        ("offload, all cached", "offload", "all hits", "offload_all_hits", 0),
        ("cpu", "cpu", "", "cpu_only", 0),
    ]:
        us = best(results["step.whole"], "step_us", backend=backend, variant=variant)
        peer = best(peers, mode=mode)
        yield [label, micros(us), micros(peer), judge(peer / us, target), f"{target}x" if target else "-"]


def step_parts(results: Results) -> Cells:
    yield ["part", "measured", "target"]
    ours = results["step.parts"]
    for batch, target in ((1, 5), (64, 15)):
        us = best(ours, case="ensure", batch=batch, miss_share=1.0)
        yield [f"ensure, batch {batch}, all missing", f"{micros(us)} µs", f"{target} µs"]
    floor = best(results.get("floors", []), method="wait_value")
    us = best(ours, case="handshake", wait="stream")
    yield ["publish to combine", f"{micros(us)} µs, {us / floor:.2f}x the floor of {micros(floor)}", "1.3x"]
    for row in (row for row in ours if row["case"] == "fetch"):
        share = row["gbps"] / row["copy_gbps"]
        yield [f"fetch of {row['experts']}", f"{row['gbps']:.1f} GB/s, {share:.0%} of a pinned copy", "90%"]


def prefill_layer(results: Results) -> Cells:
    yield ["4096 tokens, 2048 x 512", "µs", "FreeToken", "ratio", "target"]
    for row in results["prefill.layer"]:
        us, target = 1e3 * row["ms"], PREFILL_TARGETS[row["format"]]
        peer = best(results["peers"], case="layer", format=row["format"], tokens=4096)
        yield [row["format"], micros(us), micros(peer), judge(peer / us, target), f"{target}x"]


def grouped_gemm(results: Results) -> Cells:
    yield ["grouped GEMM, µs", "per expert", "pad-and-clip", "ragged", "against", "ratio", "target"]
    fastest = {row["format"]: 1e3 * min(row["ragged_ms"], row["pad_and_clip_ms"]) for row in results["prefill.gemm"]}
    torch = best(results["peers"], impl="torch._grouped_mm")
    for row in results["prefill.gemm"]:
        times = [micros(1e3 * row[f"{strategy}_ms"]) for strategy in ("baseline", "pad_and_clip", "ragged")]
        first = row["format"] == "bf16"
        rival, us, target = (f"PyTorch, {micros(torch)}", torch, 1.1) if first else ("bf16", fastest["bf16"], 1.0)
        yield [row["format"], *times, rival, judge(us / fastest[row["format"]], target), f"{target}x"]


def streaming(results: Results) -> Cells:
    yield ["streaming, nothing cached", "GB/s", "link", "ratio", "target"]
    for row in results["prefill.stream"]:
        rate, link = row["gbps"], row["link_gbps"]
        yield [row["format"], f"{rate:.1f}", f"{link:.1f}", judge(rate / link, 0.9), "0.9x"]


TABLES = {
    "layer.peers": resident,
    "layer.others": other_formats,
    "step.whole": whole_step,
    "step.parts": step_parts,
    "prefill.layer": prefill_layer,
    "prefill.gemm": grouped_gemm,
    "prefill.stream": streaming,
}


def print_table(table: Cells) -> None:
    head, *rows = table
    print("\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows]), end="\n\n")


def print_tables(results: Results) -> None:
    for name, table in TABLES.items():
        if results.get(name):
            print_table(table({"peers": [], **results}))
