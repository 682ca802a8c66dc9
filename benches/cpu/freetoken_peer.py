"""Times one MoE expert layer on FreeToken's CPU executor. Speaks the protocol of steps.py."""

import importlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from steps import MAX_TOKENS, RNG, Array, Case, Tokens, huge_copies, random_bf16, serve


@dataclass(frozen=True)
class GgufBlock:
    type_id: int
    values: int
    size: int
    half_offsets: tuple[int, ...]  # where the block keeps its fp16 scales
    scale: float  # keeps decoded weights near 0.02


GGUF_BLOCKS = {
    "q4_0": GgufBlock(2, 32, 18, (0,), 4e-3),
    "q8_0": GgufBlock(8, 32, 34, (0,), 3e-4),
    "q4_k": GgufBlock(12, 256, 144, (0, 2), 7e-5),
    "q6_k": GgufBlock(14, 256, 210, (208,), 7e-5),
    "iq4_xs": GgufBlock(23, 256, 136, (0,), 7e-5),
    "iq3_s": GgufBlock(21, 256, 110, (0,), 2e-4),
    "iq2_xxs": GgufBlock(16, 256, 66, (0,), 4e-4),
}
# mxfp4 is the gpt-oss layout, mxfp4_ds DeepSeek's.
FORMATS = ["bf16", "fp8_block", "nvfp4", "mxfp4", "mxfp4_ds", *GGUF_BLOCKS]


@dataclass(frozen=True)
class Expert:
    """One random expert, under the executor's names for the format, its banks and its options."""

    kernel: str
    banks: dict[str, Array]
    options: dict[str, int] = field(default_factory=dict)


def random_bytes(low: int, high: int, *shape: int) -> Array:
    return RNG.integers(low, high, shape, np.uint8)


def random_fp8(*shape: int) -> Array:
    """Normal, finite e4m3 codes."""
    return np.asarray(random_bytes(0x08, 0x7F, *shape) | random_bytes(0, 2, *shape) << 7)


def random_fp4_pairs(*shape: int) -> Array:
    """Two non-zero e2m1 codes per byte."""
    signs = random_bytes(0, 256, *shape) & 0x88
    return np.asarray(signs | random_bytes(1, 8, *shape) | random_bytes(1, 8, *shape) << 4)


def random_matrix(name: str, rows: int, columns: int) -> dict[str, Array]:
    """The arrays of one matrix, keyed by the suffix of their bank's name."""
    if name == "bf16":
        return {"": random_bf16(0.04, rows, columns)}
    if name == "fp8_block":
        scales = random_bf16(4e-4, math.ceil(rows / 128), math.ceil(columns / 128)) & 0x7FFF
        return {"": random_fp8(rows, columns), "_scale": scales}
    if name == "nvfp4":
        return {
            "": random_fp4_pairs(rows, columns // 2),
            "_scale": random_bytes(0x30, 0x40, rows, columns // 16),
            "_global": np.full(rows, 0.007, np.float32),
        }
    if name == "mxfp4":
        return {
            "": random_fp4_pairs(columns // 2, rows),
            "_scale": random_bytes(118, 122, columns // 32, rows),
            "_bias": random_bf16(0.04, rows),
        }
    if name == "mxfp4_ds":
        return {"": random_fp4_pairs(rows, columns // 2), "_scale": random_bytes(118, 122, rows, columns // 32)}
    block = GGUF_BLOCKS[name]
    blocks = random_bytes(0, 256, rows * columns // block.values, block.size)
    for offset in block.half_offsets:
        blocks.view(np.float16)[:, offset // 2] = block.scale * (1 + RNG.random(len(blocks)))
    return {"": blocks}


def random_expert(case: Case) -> Expert:
    name = case.format
    shapes = {"gate_up": (2 * case.intermediate, case.hidden), "down": (case.hidden, case.intermediate)}
    banks = {
        matrix + suffix: array
        for matrix, shape in shapes.items()
        for suffix, array in random_matrix(name, *shape).items()
    }
    if name in GGUF_BLOCKS:
        return Expert("gguf", banks, dict.fromkeys(("gate_up_type", "down_type"), GGUF_BLOCKS[name].type_id))
    if name == "fp8_block":
        strides = {"gu_scale_stride": banks["gate_up_scale"].shape[1], "dn_scale_stride": banks["down_scale"].shape[1]}
        return Expert(name, banks, strides)
    if name == "mxfp4_ds":
        # FreeToken leaves the rounding of the input to the GPU.
        return Expert("ds_fp4", banks, {"act_block": 128 if case.intermediate % 128 == 0 else 32, "input_prequant": 1})
    return Expert("mxfp4_triton" if name == "mxfp4" else name, banks)


def repeat(array: Array, count: int, threads: int) -> Array:
    copies = huge_copies(array, count)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda part: np.copyto(part, array), np.array_split(copies, 64)))
    return copies


def main() -> None:
    case = Case.from_arguments()
    block = GGUF_BLOCKS[case.format].values if case.format in GGUF_BLOCKS else 32
    if case.format not in FORMATS or case.hidden % block or case.intermediate % block:
        return
    module = importlib.import_module("freetoken.kernel._cpu_moe")
    module.set_ggml_cpu(importlib.import_module("freetoken.kernel.ggml_cpu").select().api)
    expert, tokens = random_expert(case), Tokens(case, np.int32)
    layers = case.layers(sum(array.nbytes for array in expert.banks.values()))
    banks = {name: repeat(array, layers * case.experts, case.threads) for name, array in expert.banks.items()}
    tables = {name: np.array([one.ctypes.data for one in bank[:: case.experts]]) for name, bank in banks.items()}
    cpus = sorted(os.sched_getaffinity(0))
    executor = module.CpuMoeExecutor(
        num_threads=case.threads,
        core_ids=cpus[: case.threads],
        num_layers=layers,
        num_experts=case.experts,
        top_k=case.top_k,
        hidden_size=case.hidden,
        inter_size=case.intermediate,
        max_tokens=MAX_TOKENS,
        formats=[(expert.kernel, {bank: table.ctypes.data for bank, table in tables.items()}, expert.options)],
        layer_formats=[0] * layers,
        activation_id=0,  # SiLU; the mxfp4 kernel always applies gpt-oss's clamped form
        apply_router_weight_on_input=0,
        swiglu_alpha=1.702,
        swiglu_limit=7.0 if case.format == "mxfp4" else math.inf,
        x_ptr=tokens.x.ctypes.data,
        y_ptr=tokens.y.ctypes.data,
        ids_ptr=tokens.ids.ctypes.data,
        w_ptr=tokens.weights.ctypes.data,
    )
    # Workers may spin between steps only if the caller has a CPU of its own.
    executor.set_spin_wait(len(cpus) > case.threads)
    os.sched_setaffinity(0, cpus[case.threads :] or cpus)
    serve(case, tokens, layers, executor.run, lambda line: print(line, flush=True))


if __name__ == "__main__":
    main()
