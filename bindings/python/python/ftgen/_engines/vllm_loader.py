"""A vLLM model loader that builds the expert layers without weights, and hands their tensors over to ftgen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn

import torch
from vllm import envs
from vllm.distributed import get_node_count, get_world_group
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

import ftgen
from ftgen._engines import launch, vllm_memory

# vLLM renames some checkpoints' quantization methods, to choose its own kernels.
ORIGINAL_NAMES = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}

# The methods of the model that is being built, if ftgen serves it. A draft model keeps its own experts.
_building: ContextVar[list[Method] | None] = ContextVar("building", default=None)


class Method(FusedMoEMethodBase):  # type: ignore[misc]
    experts: ftgen.Experts

    def create_weights(self, layer: Any, **_: Any) -> None:
        self.number: int = extract_layer_index(layer.layer_name)
        self.shape = (self.moe.hidden_dim, self.moe.num_experts, self.moe.experts_per_token)
        self.owned = _owned(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_: Any) -> Any:
        return self.experts.forward(self.number, x, topk_ids, topk_weights)


def _owned(layer: Any) -> range:
    """vLLM sums the ranks' outputs, so whole experts can stand in for a tensor-parallel rank's slices too."""
    moe = layer.moe_config
    if layer.expert_map_manager.expert_map is None:
        return range(moe.num_experts * moe.tp_rank // moe.tp_size, moe.num_experts * (moe.tp_rank + 1) // moe.tp_size)
    numbers = (layer.expert_map_manager.expert_map >= 0).nonzero().flatten().tolist()
    return range(numbers[0], numbers[-1] + 1)


class Weightless(RoutedExperts):  # type: ignore[misc]
    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        methods = _building.get()
        if methods is None:
            return super()._get_quant_method(prefix, quant_config, moe_config)
        methods.append(Method(moe_config))
        return methods[-1]

    def load_weights(self, weights: Iterable[tuple[str, Any]]) -> Any:
        """ftgen has taken the experts' tensors. vLLM would skip the others under this name too."""
        if not isinstance(self.quant_method, Method):
            return super().load_weights(weights)
        for _ in weights:
            pass
        return []


class WeightlessGptOss(Weightless, GptOssRoutedExperts):  # type: ignore[misc]
    pass


@cache
def _register_for_transformers_backend() -> None:
    """Its module imports much of vLLM's server, which other models do without."""
    from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

    @PluggableLayer.register_oot(name="TransformersRoutedExperts")
    class WeightlessTransformers(Weightless, TransformersRoutedExperts):  # type: ignore[misc]
        pass


class Loader(DefaultModelLoader):  # type: ignore[misc]
    _handover: ftgen.Handover | None = None

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        self._methods: list[Method] = []
        is_served = model_config is vllm_config.model_config and can_serve(vllm_config)
        if is_served:
            # vLLM keeps compiled models by a hash of its settings, but they pad and sum as the experts' method says.
            vllm_config.additional_config["ftgen"] = ftgen.__version__
        if is_served and model_config.using_transformers_backend():
            _register_for_transformers_backend()
        token = _building.set(self._methods if is_served else None)
        try:
            model = super().create_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        finally:
            _building.reset(token)
        if self._methods:
            self._handover = ftgen.Handover(_checkpoint_config(model_config), **_options(vllm_config, self._methods))
        elif is_served:
            launch.decline(model_config.model, "vLLM", "its expert layers are of a class of their own")
        return model

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        for name, tensor in super().get_all_weights(model_config, model):
            if self._handover:
                self._handover.push(name, tensor)
            if not (self._handover and self._handover.wants(name)):
                yield name, tensor

    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        handover, self._handover = self._handover, None
        if handover is None:
            return
        # ftgen sizes its cache by the free memory, of which torch may hold on to some.
        torch.cuda.empty_cache()
        experts = handover.finish()
        for method in self._methods:
            layer = experts.layers[method.number]
            if method.shape != (layer.hidden, layer.experts, layer.top_k):
                raise ftgen.Error(f"vLLM's layer {layer.number} is not the checkpoint's; run it without `ftgen exec`")
            method.experts = experts
        model.load_weights = _refuse_new_weights
        launch.announce(model_config.model, experts)


def _refuse_new_weights(weights: Any) -> NoReturn:
    """vLLM would change the rest of the model, and leave the old experts in it."""
    raise ftgen.Error("ftgen cannot replace the weights of a running model; run it without `ftgen exec`")


def _checkpoint_config(model_config: Any) -> Any:
    config = model_config.hf_config.to_dict()
    for part in (config, config.get("text_config") or {}):
        quantization = part.get("quantization_config") or {}
        if name := ORIGINAL_NAMES.get(quantization.get("quant_method", "")):
            part["quantization_config"] = quantization | {"quant_method": name}
    return config


def can_serve(config: Any) -> bool:
    parallel = config.parallel_config
    sends_routes = parallel.use_all2all and parallel.all2all_backend != "allgather_reducescatter"
    obstacles = {
        "vLLM's LoRA adapters need its own experts": config.lora_config is not None,
        "--enable-eplb moves experts among ranks": parallel.enable_eplb,
        "ftgen needs each rank's experts in one range": parallel.expert_placement_strategy != "linear",
        "ftgen needs --all2all-backend allgather_reducescatter": sends_routes,
        "--weight-transfer-config replaces the experts' weights": config.weight_transfer_config is not None,
        "a token's last bits depend on its batch, against VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "AITER's fusion puts the shared experts among the routed ones": envs.VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS,
        "ftgen cannot add to this `additional_config`": not isinstance(config.additional_config, dict),
    }
    try:
        launch.refuse_any(obstacles)
        ftgen.Handover(_checkpoint_config(config.model_config), **launch.options())
    except ftgen.Error as error:
        launch.decline(config.model_config.model, "vLLM", error)
        return False
    return True


def rank_on_this_host() -> tuple[int, int]:
    """Data-parallel replicas share the cores too, though `local_world_size` leaves them out."""
    world = get_world_group()
    ranks_here = math.ceil(world.world_size / get_node_count())
    return world.rank % ranks_here, ranks_here


def _options(config: Any, methods: list[Method]) -> dict[str, Any]:
    own: dict[str, Any] = {"layers": [method.number for method in methods], "experts": methods[0].owned}
    if config.device_config.device_type == "cpu":
        # vLLM has already given each rank's OpenMP team its own cores.
        return own | {"backend": "cpu", "openmp": True} | launch.options()
    if get_world_group().world_size > 1:
        own["rank"] = rank_on_this_host()
    free, total = torch.cuda.mem_get_info()
    budget = {"reserve_bytes": vllm_memory.bytes_to_leave(config, free + torch.cuda.memory_reserved(), total)}
    largest_graph = config.compilation_config.max_cudagraph_capture_size or 0
    return own | {"device": torch.cuda.current_device()} | launch.options_over(budget, largest_graph)


def register() -> None:
    PluggableLayer.register_oot(name="RoutedExperts")(Weightless)
    PluggableLayer.register_oot(name="GptOssRoutedExperts")(WeightlessGptOss)
    for load_format in ("auto", "hf", "safetensors"):
        register_model_loader(load_format)(Loader)
