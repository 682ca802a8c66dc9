"""The layer that resident.py times: its weights, its steps, the f32 reference, and ftgen on them.

Tensors are made on torch's default device.
"""

import json
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch_peer import WEIGHT_COPIES, Shape, calls_per_graph

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
MOST_TOKENS = 4096

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # takes a step, and returns y


class Step(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


class Matrix(NamedTuple):
    """One projection of every expert, as a checkpoint stores it. Four-bit codes are two to a byte, low nibble first."""

    codes: Tensor
    scales: Tensor
    factors: Tensor  # one for each expert; only NVFP4 has them


class Weights(NamedTuple):
    shape: Shape
    format: str
    gate_up: Matrix
    down: Matrix


def random_matrix(fmt: str, experts: int, rows: int, columns: int) -> Matrix:
    """Random codes, under scales that keep the outputs near 1 and that bf16 and f16 both hold exactly."""
    std = columns**-0.5

    def around(mean: float, *size: int) -> Tensor:
        return torch.empty(experts, *size, dtype=BF16).uniform_(0.5 * mean, 1.5 * mean)

    ones = torch.ones(experts)
    if fmt == "bf16":
        return Matrix(torch.empty(experts, rows, columns, dtype=BF16).normal_(std=std), ones, ones)
    if fmt == "fp8_block":
        codes = torch.empty(experts, rows, columns, dtype=FP8)
        for part in codes.split(16):
            part.copy_(torch.randn(part.shape).mul_(100).clamp_(-448, 448))
        return Matrix(codes, around(std / 100, rows // 128, columns // 128).float(), ones)
    codes = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8)
    if fmt == "int4_sym":
        return Matrix(codes, around(std / 4.6, rows, columns // 128), ones)
    if fmt == "nvfp4":
        return Matrix(codes, around(64, rows, columns // 16).to(FP8), around(std / 64 / 2.9).float())
    top = 127 + round(math.log2(std / 2.9))
    exponents = torch.randint(top - 1, top + 2, (experts, rows, columns // 32), dtype=torch.uint8)
    return Matrix(codes, exponents, ones)


def random_weights(shape: Shape, fmt: str) -> Weights:
    torch.manual_seed(0)
    h, i, e, _ = shape
    return Weights(shape, fmt, random_matrix(fmt, e, 2 * i, h), random_matrix(fmt, e, h, i))


def dequantize(fmt: str, matrix: Matrix, expert: int, table: Tensor) -> Tensor:
    codes, scales, factor = (part[expert] for part in matrix)
    if fmt == "bf16":
        return codes.float()
    if fmt == "fp8_block":
        return (codes.float().view(len(scales), 128, -1, 128) * scales[:, None, :, None]).view(codes.shape)
    values = table[torch.stack((codes & 15, codes >> 4), -1).int()].view(*scales.shape, -1)
    steps = torch.exp2(scales.float() - 127) if fmt == "mxfp4" else scales.float()
    return (values * steps[..., None] * factor).flatten(1)


def reference(layer: Weights, step: Step) -> Tensor:
    """The layer in f32."""
    values = range(-8, 8) if layer.format == "int4_sym" else [*E2M1, *(-value for value in E2M1)]
    table, y = torch.tensor(values, dtype=torch.float32), torch.zeros(step.x.shape)
    counts = step.ids.flatten().bincount().tolist()
    for expert, routes in enumerate(step.ids.flatten().argsort().split(counts)):
        tokens = routes // step.ids.shape[1]
        gate, up = (step.x[tokens].float() @ dequantize(layer.format, layer.gate_up, expert, table).T).chunk(2, -1)
        rows = (gate * torch.sigmoid(gate) * up) @ dequantize(layer.format, layer.down, expert, table).T
        y.index_add_(0, tokens, rows * step.weights.flatten()[routes, None])
    return y


def steps_of(shape: Shape, tokens: int, routes: str) -> list[Step]:
    """The steps of one graph, the same for every engine. Skewed routes weigh an expert by 1 / (rank + 8)."""
    torch.manual_seed(tokens)
    popularity = 1 / (torch.randperm(shape.experts) + 8) if routes == "skewed" else torch.ones(shape.experts)

    def step() -> Step:
        ids = popularity.expand(tokens, -1).multinomial(shape.top_k).int()
        return Step(torch.randn(tokens, shape.hidden, dtype=BF16), ids, torch.randn(ids.shape).softmax(-1))

    return [step() for _ in range(calls_per_graph(tokens))]


def write_config(folder: Path, shape: Shape, layers: int) -> Path:
    sizes = dict(hidden_size=shape.hidden, moe_intermediate_size=shape.inter, num_hidden_layers=layers)
    routing = dict(num_experts=shape.experts, num_experts_per_tok=shape.top_k, hidden_act="silu")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", **sizes, **routing}))
    return folder / "config.json"


def write_checkpoint(folder: Path, layer: Weights) -> None:
    fmt = layer.format
    tensors: dict[str, Tensor] = {}
    gate_up, down = (Matrix(*(part.cpu() for part in matrix)) for matrix in (layer.gate_up, layer.down))
    for expert in range(layer.shape.experts):
        for name, matrix, half in (("gate", gate_up, 0), ("up", gate_up, 1), ("down", down, None)):
            codes, scales, factor = (part[expert] for part in matrix)
            if half is not None:
                codes, scales = codes.chunk(2)[half], scales.chunk(2)[half] if scales.dim() else scales
            if fmt == "int4_sym":
                stored = dict(weight_packed=codes.view(torch.int32), weight_scale=scales.half())
                stored["weight_shape"] = torch.tensor([len(codes), 2 * codes.shape[1]])
            else:
                stored = {
                    "bf16": dict(weight=codes),
                    "fp8_block": dict(weight=codes, weight_scale_inv=scales),
                    "nvfp4": dict(weight=codes, weight_scale=scales, weight_scale_2=factor.clone()),
                    "mxfp4": dict(weight_packed=codes, weight_scale=scales),
                }[fmt]
            tensors |= {f"model.layers.0.mlp.experts.{expert}.{name}_proj.{key}": t for key, t in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    write_config(folder, layer.shape, 1)


def ftgen_on(layer: Weights, **options: Any) -> Forward:
    """ftgen on the peers' weights, for its error."""
    import ftgen

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), layer)
        return partial(ftgen.Experts(folder, **options).forward, 0)


def ftgen_copies(shape: Shape, fmt: str, **options: Any) -> list[Forward]:
    """ftgen on random weights of its own, for its time: the copies are layers of one model."""
    import ftgen

    with tempfile.TemporaryDirectory() as folder:
        experts = ftgen.Experts(write_config(Path(folder), shape, WEIGHT_COPIES), format=fmt, **options)
    return [partial(experts.forward, number) for number in experts.layers]
