"""Times one bf16 MoE expert layer on kt-kernel's AMX build. Speaks the protocol of steps.py."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from steps import MAX_TOKENS, Array, Case, Tokens, from_bf16, random_bf16, serve


def load_extension() -> Any:
    """The compiled module alone, without the package around it, which needs PyTorch."""
    path = next(path for folder in sys.path for path in Path(folder).glob("kt_kernel/_kt_kernel_ext_amx.*.so"))
    spec = importlib.util.spec_from_file_location("kt_kernel_ext", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def first_token_error(tokens: Tokens, matrices: dict[str, Array]) -> float:
    gate, up, down = map(from_bf16, matrices.values())
    g, u = (np.einsum("ij,j", matrix, from_bf16(tokens.x[0])) for matrix in (gate, up))
    expected = np.einsum("ij,j", down, g / (1 + np.exp(-g)) * u) * tokens.weights[0].sum()
    return float(np.linalg.norm(from_bf16(tokens.y[0]) - expected) / np.linalg.norm(expected))


def main() -> None:
    case = Case.from_arguments()
    if case.format != "bf16" or "amx_bf16" not in Path("/proc/cpuinfo").read_text():
        return
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The library logs to standard output.

    extension = load_extension()
    pool = extension.WorkerPoolConfig()
    pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [case.threads]
    infer = extension.CPUInfer(pool)
    inner = (case.intermediate, case.hidden)
    shapes = {"gate": inner, "up": inner, "down": inner[::-1]}
    matrices = {role: random_bf16(0.04, *shape) for role, shape in shapes.items()}
    on_gpu, identity = np.zeros(case.experts, np.bool_), np.arange(case.experts, dtype=np.int64)
    layers = []
    for index in range(case.layers(sum(matrix.nbytes for matrix in matrices.values()))):
        config = extension.moe.MOEConfig(case.experts, case.top_k, case.hidden, case.intermediate, on_gpu.ctypes.data)
        config.layer_idx, config.pool, config.max_len = index, infer.backend_, MAX_TOKENS
        for role, matrix in matrices.items():
            setattr(config, f"{role}_projs", [[matrix.ctypes.data] * case.experts])
            setattr(config, f"{role}_scales", [[0] * case.experts])
        layers.append(extension.moe.AMXBF16_MOE(config))
        infer.submit(layers[-1].load_weights_task(identity.ctypes.data))
        infer.sync()

    tokens, count = Tokens(case, np.int64), np.zeros(1, np.int32)
    pointers = [array.ctypes.data for array in (tokens.ids, tokens.weights, tokens.x, tokens.y)]
    arguments = (count.ctypes.data, case.top_k, *pointers, False)

    def run(layer: int, batch: int) -> None:
        count[0] = batch
        layers[layer].forward(*arguments)

    def say(line: str) -> None:
        if line != "ready" and not first_token_error(tokens, matrices) < 0.1:
            sys.exit("the output is wrong")
        print(line, file=results)

    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[case.threads :] or cpus)
    serve(case, tokens, len(layers), run, say)


if __name__ == "__main__":
    main()
