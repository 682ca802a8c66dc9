#!/usr/bin/env python3
"""Times one resident expert layer on a Hopper GPU: ftgen beside Marlin, Humming, DeepGEMM and vLLM's Triton kernels.

    resident.py [ENGINE/FORMAT ...] > lines.jsonl && resident_tables.py lines.jsonl

It needs nvcc on the PATH, and Python 3.12 with ftgen's wheel, torch 2.11, vLLM 0.36.0 and humming-kernels 0.1.20.
Under a driver older than CUDA 13.2, run assemble_marlin.py first. All parts compile and are checked side by side; then
they are timed one at a time, on the same inputs and routes, while no other part uses the GPU.
"""

# Triton's kernels take no annotations but `constexpr`.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import argparse
import fcntl
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # CUDA stays untouched until after fork
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # else vLLM requantizes FP8 weights to power-of-two scales

import torch
import triton
import triton.language as tl
from deep_gemm_peer import deep_gemm, deep_gemm_mega
from resident_layer import (
    BF16,
    FP8,
    Forward,
    Step,
    Weights,
    ftgen_copies,
    ftgen_on,
    random_weights,
    reference,
    steps_of,
)
from resident_tables import BITS, PEER_TOKENS
from torch_peer import SHAPES, WEIGHT_COPIES, Shape, case, mean_distinct, rel_error, run_parts, time_graph
from vllm.model_executor.layers.fused_moe import override_config
from vllm_peer import as_a_worker, humming, marlin, triton_tilings, vllm_triton

GEOMETRIES = SHAPES[:2]
# For ftgen's curve. They are closest around the switches from the decode kernels to the GEMM.
MORE_TOKENS = (2, 4, 16, 24, 32, 48, 65, 96, 97, 128, 256, 1024, 2048)
QUANTIZED = ("int4_sym", "nvfp4", "mxfp4", "fp8_block")
Part = tuple[str, Callable[[], None]]


class Engine(NamedTuple):
    name: str
    formats: tuple[str, ...]
    inputs: str  # what it rounds a long batch's activations to
    build: Callable[[Weights], Forward]
    routes: tuple[str, ...] = ("uniform", "skewed")
    # ftgen's, with which it is timed on weights of its own.
    options: dict[str, Any] | None = None

    def tilings(self, fmt: str, tokens: int) -> list[dict[str, int] | None]:
        return triton_tilings(fmt, tokens) if self.build is vllm_triton else [None]


def ftgen_at(precision: str, formats: tuple[str, ...], inputs: str) -> Engine:
    options: dict[str, Any] = {"backend": "gpu", "precision": precision, "ignore_profile": True}
    return Engine("ftgen", formats, inputs, partial(ftgen_on, **options), options=options)


def either_input(name: str, build: Callable[[Weights], Forward], **more: Any) -> list[Engine]:
    return [Engine(name, (fmt,), inputs, build, **more) for fmt, inputs in (("bf16", "bf16"), ("fp8_block", "fp8"))]


FP8_TOKEN, FP8_GROUP = {"a_dtype": "float8e4m3"}, {"a_dtype": "float8e4m3", "input_scale_group_size": 128}
ENGINES = [
    ftgen_at("fast", tuple(BITS), "bf16"),
    ftgen_at("fp8", ("int4_sym", "mxfp4", "fp8_block"), "fp8"),
    Engine("marlin", QUANTIZED, "bf16", marlin),
    Engine("humming", QUANTIZED, "bf16", partial(humming, inputs={})),
    Engine("humming_grouped", ("int4_sym",), "bf16", partial(humming, inputs={}, grouped=True)),
    Engine("humming_fp8", ("int4_sym", "mxfp4"), "fp8", partial(humming, inputs=FP8_TOKEN)),
    Engine("humming_fp8", ("fp8_block",), "fp8", partial(humming, inputs=FP8_GROUP)),
    *either_input("deepgemm_masked", partial(deep_gemm, masked=True), routes=("uniform",)),
    *either_input("deepgemm_contiguous", partial(deep_gemm, masked=False)),
    Engine("deepgemm_mega", ("mxfp4", "fp8_block"), "fp8", deep_gemm_mega),
    *either_input("vllm_triton", vllm_triton),
]


def answers_to(steps: list[Step], layer: Weights) -> tuple[torch.Tensor, ...]:
    together = Step(*map(torch.cat, zip(*steps, strict=True)))
    return tuple(reference(layer, together).split([len(step.x) for step in steps]))


def check(engine: Engine, fmt: str, shape: Shape) -> None:
    """Runs each size once, which also fills the compilers' caches."""
    with torch.device("cuda"):
        steps = [steps_of(shape, tokens, "uniform")[0] for tokens in PEER_TOKENS]
        layer = random_weights(shape, fmt)
        answers = answers_to(steps, layer)
    forward = engine.build(layer)
    del layer
    torch.cuda.empty_cache()
    for tokens, step, answer in zip(PEER_TOKENS, steps, answers, strict=True):
        for tiling in engine.tilings(fmt, tokens):
            labels = dict(engine=engine.name, format=fmt, inputs=engine.inputs, shape=shape, tokens=tokens)
            with case("check", **labels) as row, override_config(tiling):
                row["rel_error"] = rel_error(forward(*step), answer)


def run_step(copies: list[Forward], steps: list[Step], number: int) -> torch.Tensor:
    return copies[number % WEIGHT_COPIES](*steps[number])


def shared_lock(path: str) -> int:
    """A lock on a file, unlike one of multiprocessing, ends with a part that fails."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def measure(engine: Engine, fmt: str, shape: Shape) -> None:
    # Parts make their weights side by side, and free them together, since that uses the GPU too.
    weights, gpu = shared_lock(os.path.dirname(os.path.abspath(__file__))), shared_lock(__file__)
    # A card that has just drawn much power lowers its clock, so all engines meet the same cases in the same order.
    cases = list(itertools.product(engine.routes, PEER_TOKENS))
    cases += itertools.product(engine.routes, MORE_TOKENS if engine.options else ())
    with torch.device("cuda"):
        graphs = [steps_of(shape, tokens, routes) for routes, tokens in cases]
    if engine.options:
        copies, answers = ftgen_copies(shape, fmt, **engine.options), None
    else:
        with torch.device("cuda"):
            layers = [random_weights(shape, fmt) for _ in range(WEIGHT_COPIES)]
            answers = answers_to([steps[0] for steps in graphs], layers[0])
        copies = [engine.build(layer) for layer in layers]
    copies[0](*graphs[len(PEER_TOKENS) - 1][0])  # grows every scratch buffer to its full size
    torch.cuda.synchronize()
    fcntl.flock(gpu, fcntl.LOCK_EX)
    for number, ((routes, tokens), steps) in enumerate(zip(cases, graphs, strict=True)):
        labels = dict(engine=engine.name, format=fmt, inputs=engine.inputs, shape=shape, routes=routes, tokens=tokens)
        distinct, call = mean_distinct(torch.stack([step.ids for step in steps])), partial(run_step, copies, steps)
        for tiling in engine.tilings(fmt, tokens):
            with case("time", **labels, distinct=distinct, tiling=tiling) as row, override_config(tiling):
                error = {"rel_error": rel_error(call(0), answers[number])} if answers else {}
                row.update(time_graph(call, len(steps))._asdict(), **error)
    os.close(gpu)
    fcntl.flock(weights, fcntl.LOCK_EX)


@triton.jit
def read_all(words, sums, BLOCK: tl.constexpr):
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)), 0))


def ceilings() -> None:
    def median_us(call: Callable[[], object]) -> float:
        return time_graph(lambda _: call(), WEIGHT_COPIES).us

    with case("ceilings", gpu=torch.cuda.get_device_name()) as row, torch.device("cuda"):
        words, sums, one = torch.randn(1 << 29), torch.empty(1 << 16), torch.ones(())
        (a, b), flops = torch.randn(2, 8192, 8192, dtype=BF16), 2 * 8192**3
        in_fp8 = partial(torch._scaled_mm, a.to(FP8), b.to(FP8).T, one, one, out_dtype=BF16, use_fast_accum=True)
        row["read_gbps"] = (
            words.nbytes / median_us(lambda: read_all[(len(sums),)](words, sums, 8192, num_warps=8)) / 1e3
        )
        row["bf16_tflops"] = flops / median_us(partial(torch.mm, a, b.T)) / 1e6
        row["fp8_tflops"] = flops / median_us(in_fp8) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", default=[""], help="beginnings of the parts' names")
    parser.add_argument("--list", action="store_true", help="only name the parts")
    parser.add_argument("--jobs", type=int, default=10, help="the parts that compile at once; each takes about 5 GB")
    parser.add_argument("--together", type=int, default=2, help="the parts that hold weights at once; up to 30 GB each")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each part")
    arguments = parser.parse_args()

    def parts(work: Callable[[Engine, str, Shape], None]) -> list[Part]:
        named = [
            (f"{engine.name}/{fmt}/{engine.inputs}/{shape.hidden}", partial(work, engine, fmt, shape))
            for engine, shape in itertools.product(ENGINES, GEOMETRIES)
            for fmt in engine.formats
        ]
        return [(name, partial(as_a_worker, job)) for name, job in named if name.startswith(tuple(arguments.prefixes))]

    if arguments.list:
        return print("\n".join(name for name, _ in parts(check)))
    failed = run_parts(parts(check), arguments.jobs, arguments.timeout)
    run_parts([("ceilings", ceilings)], 1, arguments.timeout)
    timings = [part for part in parts(measure) if part[0] not in failed]
    for first in range(0, len(timings), arguments.together):
        run_parts(timings[first : first + arguments.together], arguments.together, arguments.timeout)


if __name__ == "__main__":
    main()
