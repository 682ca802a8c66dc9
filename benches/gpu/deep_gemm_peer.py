"""DeepGEMM's grouped products with as little as possible around them, and its kernel for a whole layer."""

# Triton's kernels take no annotations but `constexpr`.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from resident_layer import BF16, FP8, MOST_TOKENS, Forward, Matrix, Weights
from torch import Tensor
from torch_peer import Shape


@triton.jit
def rank_routes(ids, ranks, counts, routes, BLOCK: tl.constexpr):
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = route < routes
    expert = tl.load(ids + route, real, 0)
    tl.store(ranks + route, tl.atomic_add(counts + expert, 1, real, sem="relaxed"), real)


@triton.jit
def store_row(values, group, row, out, scales, span, GROUPS: tl.constexpr, QUANTIZE: tl.constexpr):
    """Stores some groups of 128 columns. Scales are column-major within each `span` rows, as DeepGEMM reads them."""
    if QUANTIZE:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
        tl.store(scales + (row // span * GROUPS + group) * span + row % span, scale)
        values = values * (1 / scale)[:, None]
    at = (row.to(tl.int64) * GROUPS + group[:, None]) * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + at, values.to(out.dtype.element_ty))


@triton.jit
def spread_rows(
    x, ids, ranks, counts, places, ends, out, scales, span,
    GROUPS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ALIGN: tl.constexpr, QUANTIZE: tl.constexpr,
):  # fmt: skip
    """Copies a token to the rows of its routes. An ALIGN of 0 is the masked layout, with `span` rows an expert."""
    token, group = tl.program_id(0), tl.program_id(1) * 8 + tl.arange(0, 8)
    values = tl.load(x + (token * GROUPS + group[:, None]) * 128 + tl.arange(0, 128)[None, :]).to(tl.float32)
    route = token * TOP_K + tl.arange(0, TOP_K)
    expert, rows = tl.load(ids + route), tl.load(ranks + route)
    if ALIGN == 0:
        rows += expert * span
    else:
        every = tl.arange(0, EXPERTS)
        count = tl.load(counts + every)
        padded = (count + ALIGN - 1) // ALIGN * ALIGN
        rows += tl.sum(tl.where(every[None, :] < expert[:, None], padded[None, :], 0), 1)
        if token + tl.program_id(1) == 0:
            tl.store(ends + every, tl.cumsum(padded, 0) - padded + count)
    tl.store(places + route, rows)
    for r in tl.static_range(TOP_K):
        row = tl.sum(tl.where(tl.arange(0, TOP_K) == r, rows, 0), 0)
        store_row(values, group, row, out, scales, span, GROUPS, QUANTIZE)


@triton.jit
def activate_rows(gate_up, places, out, scales, span, GROUPS: tl.constexpr, QUANTIZE: tl.constexpr):
    row, group = tl.load(places + tl.program_id(0)), tl.program_id(1) * 4 + tl.arange(0, 4)
    at = gate_up + (row.to(tl.int64) * 2 * GROUPS + group[:, None]) * 128 + tl.arange(0, 128)[None, :]
    gate, up = tl.load(at).to(tl.float32), tl.load(at + GROUPS * 128).to(tl.float32)
    store_row(gate * tl.sigmoid(gate) * up, group, row, out, scales, span, GROUPS, QUANTIZE)


@triton.jit
def sum_rows(rows, places, weights, y, HIDDEN: tl.constexpr, TOP_K: tl.constexpr):
    token, column = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for r in tl.static_range(TOP_K):
        row = tl.load(places + token * TOP_K + r).to(tl.int64)
        total += tl.load(rows + row * HIDDEN + column).to(tl.float32) * tl.load(weights + token * TOP_K + r)
    tl.store(y + token * HIDDEN + column, total.to(y.dtype.element_ty))


# For each expert: enough for uniform routes, but not for skewed ones.
MASKED_ROWS = 512


def deep_gemm(layer: Weights, masked: bool) -> Forward:
    from vllm.third_party import deep_gemm as dg

    dg.set_pdl(True)
    (h, i, e, k), fp8 = layer.shape, layer.format == "fp8_block"
    new = partial(torch.empty, device="cuda")

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, routes = len(x), ids.numel()
        expected = triton.cdiv(routes, e)
        align = 64 if expected <= 48 else 128
        span = MASKED_ROWS if masked else triton.cdiv(routes + min(routes, e) * (align - 1), align) * align
        lead = (e, span) if masked else (span,)
        counts = torch.zeros(e, dtype=torch.int32, device="cuda")
        ranks, places, ends = torch.empty_like(ids), torch.empty_like(ids), torch.empty_like(counts)

        def operand(columns: int) -> tuple[Tensor, Tensor]:
            return new(*lead, columns, dtype=FP8 if fp8 else BF16), new(*lead[:-1], columns // 128, span).mT

        def product(rows: tuple[Tensor, Tensor], matrix: Matrix) -> Tensor:
            out = new(*lead, matrix.codes.shape[1], dtype=BF16)
            a, b = (rows, matrix[:2]) if fp8 else (rows[0], matrix.codes)
            if masked:
                gemm = dg.m_grouped_fp8_gemm_nt_masked if fp8 else dg.m_grouped_bf16_gemm_nt_masked
                gemm(a, b, out, counts, expected)
            else:
                dg.set_mk_alignment_for_contiguous_layout(align)
                gemm = dg.m_grouped_fp8_gemm_nt_contiguous if fp8 else dg.m_grouped_bf16_gemm_nt_contiguous
                gemm(a, b, out, ends, use_psum_layout=True, expected_m_for_psum_layout=expected)
            return out

        first, second, y = operand(h), operand(i), torch.empty_like(x)
        rank_routes[(triton.cdiv(routes, 256),)](ids, ranks, counts, routes, 256)
        spread = spread_rows[tokens, h // 1024]
        spread(x, ids, ranks, counts, places, ends, *first, span, h // 128, e, k, 0 if masked else align, fp8)
        gate_up = product(first, layer.gate_up)
        activate_rows[routes, i // 512](gate_up, places, *second, span, i // 128, fp8, num_warps=1)
        sum_rows[tokens, h // 1024](product(second, layer.down), places, weights, y, h, k)
        return y

    return forward


MEGA_BUFFERS: dict[Shape, Any] = {}


def deep_gemm_mega(layer: Weights) -> Forward:
    """The whole layer in one kernel, after one that quantizes x. It is meant for expert parallelism."""
    from vllm.model_executor.layers.fused_moe.prepare_megamoe import prepare_megamoe_inputs
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
    from vllm.third_party import deep_gemm as dg

    dg.set_pdl(True)
    (h, i, e, k), fp4 = layer.shape, layer.format == "mxfp4"
    if layer.shape not in MEGA_BUFFERS:
        alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
        kind = "fp8xfp4" if fp4 else "fp8xfp8"
        MEGA_BUFFERS[layer.shape] = dg.get_symm_buffer_for_mega_moe(alone, e, MOST_TOKENS, k, h, i, mma_type=kind)
    buffer = MEGA_BUFFERS[layer.shape]

    def pair(matrix: Matrix) -> tuple[Tensor, Tensor]:
        if fp4:
            return matrix.codes.view(torch.int8), matrix.scales.view(torch.int32).mT.contiguous().mT
        return matrix.codes, matrix.scales

    first, second = dg.transform_weights_for_mega_moe(pair(layer.gate_up), pair(layer.down))

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        staged = (part[: len(x)] for part in (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights))
        prepare_megamoe_inputs(x, weights, ids, *staged, hidden_quant=kFp8Dynamic128Sym)
        y = torch.empty_like(x)
        dg.fp8_fp4_mega_moe(y, first, second, buffer)
        return y

    return forward
