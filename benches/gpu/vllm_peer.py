"""Marlin, Humming and vLLM's Triton kernels, each behind the expert class that vLLM runs it with."""

import json
from collections.abc import Callable
from typing import Any

import torch
from resident_layer import BF16, MOST_TOKENS, Forward, Matrix, Weights
from resident_tables import PEER_TOKENS
from torch import Tensor
from torch_peer import Shape
from vllm import _custom_ops as ops
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager


def as_a_worker(work: Callable[[], None]) -> None:
    """Runs it with what vLLM's layers expect of their process."""
    torch.cuda.set_stream(torch.cuda.Stream())
    init_workspace_manager(torch.device("cuda", 0))
    # The workspace must not move under a graph.
    current_workspace_manager().get_simultaneous(((1 << 30,), torch.uint8))
    with torch.no_grad(), override_forward_context(ForwardContext({}, {}, {})):
        work()


def layer_config(shape: Shape) -> Any:
    return moe.FusedMoEConfig(
        num_experts=shape.experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.inter,
        num_local_experts=shape.experts,
        num_logical_experts=shape.experts,
        activation=MoEActivation.SILU,
        device=torch.device("cuda", 0),
        routing_method=moe.RoutingMethodType.Renormalize,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=BF16,
        max_num_tokens=MOST_TOKENS,
    )


def host_module(shape: Shape, **tensors: Tensor) -> Any:
    """What vLLM's weight converters expect of a layer."""
    module: Any = torch.nn.Module()
    module.num_experts, module.hidden_size = shape.experts, shape.hidden
    module.intermediate_size_per_partition, module.weight_block_size = shape.inter, [128, 128]
    module.params_dtype = module.orig_dtype = BF16
    module.moe_config, module.layer_name = layer_config(shape), "experts"
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


def through_vllm(experts: Any, gate_up: Any, down: Any) -> Forward:
    """The path of a vLLM layer on one GPU, from after the router to the weighted sum."""
    kernel, config = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts), experts.moe_config

    def forward(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor = kernel.apply(x, gate_up, down, weights, ids, config.activation, config.num_experts, None, False)
        return y

    return forward


def marlin(layer: Weights) -> Forward:
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8

    shape, fmt, a, b = layer
    module = host_module(shape)

    def int4(matrix: Matrix) -> tuple[Tensor, Tensor]:
        rows, columns = matrix.codes.shape[1], 2 * matrix.codes.shape[2]
        codes = ops.gptq_marlin_moe_repack(matrix.codes.view(torch.int32).mT.contiguous(), columns, rows, 4)
        return codes, marlin_utils.marlin_moe_permute_scales(matrix.scales.mT.contiguous(), columns, rows, 128)

    if fmt == "int4_sym":
        (w1, s1), (w2, s2) = int4(a), int4(b)
        quant = moe.int4_w4a16_moe_quant_config(s1, s2, block_shape=[0, 128])
    elif fmt == "nvfp4":
        w1, s1, g1, w2, s2, g2 = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(module, *a, *b, True)
        quant = moe.nvfp4_w4a16_moe_quant_config(g1, g2, s1, s2)
    elif fmt == "mxfp4":
        prepare = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin
        w1, w2, s1, s2, _, _ = prepare(module, a.codes, b.codes, a.scales, b.scales, None, None)
        quant = moe.mxfp4_w4a16_moe_quant_config(s1, s2)
    else:
        w1, w2, s1, s2 = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(module, a.codes, b.codes, a.scales, b.scales)
        quant = moe.fp8_w8a16_moe_quant_config(s1, s2, block_shape=[128, 128])
    return through_vllm(MarlinExperts(module.moe_config, quant), w1, w2)


def humming(layer: Weights, inputs: dict[str, Any], grouped: bool = False) -> Forward:
    """`inputs` says how activations are quantized; if it is empty they stay bf16."""
    from humming.schema import HummingInputSchema, HummingWeightSchema
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
    from vllm.model_executor.layers.quantization.utils import humming as glue

    fmt = layer.format
    dtype, group, scale_dtype = {
        "int4_sym": ("uint4", 128, "bfloat16"),
        "nvfp4": ("float4e2m1", 16, "float8e4m3"),
        "mxfp4": ("float4e2m1", 32, "float8e8m0"),
        "fp8_block": ("float8e4m3", 128, "bfloat16"),
    }[fmt]
    second = "tensor" if fmt == "nvfp4" else None
    schema = HummingWeightSchema(
        b_dtype=dtype, bs_dtype=scale_dtype, weight_scale_group_size=group, weight_scale_2_type=second
    )
    tensors = {}
    for name, (codes, scales, factors) in (("w13", layer.gate_up), ("w2", layer.down)):
        if fmt == "fp8_block":  # as Humming's own reader of such checkpoints does
            scales = scales.repeat_interleave(128, 1).to(BF16)
        tensors[f"{name}_weight"] = codes.view(torch.int32).clone()
        tensors[f"{name}_weight_scale"] = (scales.view(torch.float8_e8m0fnu) if fmt == "mxfp4" else scales).clone()
        if second:
            tensors[f"{name}_weight_scale_2"] = factors[:, None].clone()
    module = host_module(layer.shape, **tensors)
    glue.convert_to_humming_moe_kernel_format(
        module, weight_schema=schema, input_schema=HummingInputSchema(**inputs), allow_input_schema_fallback=False
    )
    kind = fused_humming_moe.HummingGroupedExperts if grouped else fused_humming_moe.HummingIndexedExperts
    experts = kind(module.moe_config, glue.get_humming_moe_quant_config(module))
    routes = [1, *(tokens * layer.shape.top_k for tokens in PEER_TOKENS)]  # its launcher always looks up 1 as well
    for name in ("w13", "w2"):  # compiles only those of its kernels that these sizes select
        spans = getattr(experts, f"{name}_tuning_config")
        used = [span for span in spans if any(span[0] < count <= span[1] for count in routes)]
        setattr(experts, f"{name}_tuning_config_str", json.dumps(used))
    return through_vllm(experts, module.w13_weight, module.w2_weight)


def fp8_config(layer: Weights) -> Any:
    return moe.fp8_w8a8_moe_quant_config(layer.gate_up.scales, layer.down.scales, block_shape=[128, 128])


def vllm_triton(layer: Weights) -> Forward:
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    quant = moe.FUSED_MOE_UNQUANTIZED_CONFIG if layer.format == "bf16" else fp8_config(layer)
    return through_vllm(TritonExperts(layer_config(layer.shape), quant), layer.gate_up.codes, layer.down.codes)


def triton_tilings(fmt: str, tokens: int) -> list[dict[str, int] | None]:
    """vLLM's own choice, then a short sweep."""
    deep = 256 if fmt == "bf16" else 128
    if tokens <= 64:
        tiles = [(16, 32, deep, 4, 4), (16, 32, 128, 4, 6), (16, 64, 128, 4, 5), (16, 64, deep, 4, 3)]
        tiles += [(16, 128, 128, 4, 3), (16, 128, 128, 8, 4)]
    elif tokens <= 512:
        tiles = [(32, 64, 128, 4, 4), (32, 128, 128, 4, 3), (64, 64, 128, 4, 4), (64, 128, 128, 4, 4)]
    elif fmt == "bf16":
        tiles = [(64, 256, 64, 4, 4), (128, 128, 64, 4, 3), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4)]
    else:
        tiles = [(64, 128, 128, 4, 4), (64, 256, 128, 8, 4), (128, 128, 128, 8, 3), (128, 128, 128, 8, 4)]
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
    return [None, *({**dict(zip(names, tile, strict=True)), "GROUP_SIZE_M": 1, "SPLIT_K": 1} for tile in tiles)]
