"""`ftgen exec -- ft serve`. FreeToken has no plug-ins, so this replaces the private method that builds its cache."""

from __future__ import annotations

from functools import partial
from importlib.metadata import version
from types import ModuleType, SimpleNamespace
from typing import Any

import ftgen
from ftgen._engines import launch

# What --hf-overrides may change without changing an expert.
HARMLESS_OVERRIDES = ("rope", "max_position_embeddings")


def adapt(module: ModuleType) -> None:
    if not launch.is_known("FreeToken", version("freetoken"), "0.2.1"):
        return
    stock = module.Engine._init_offload_moe_cache

    def init_cache(engine: Any, config: Any) -> Any:
        try:
            return _take_over(module, engine, config)
        except ftgen.Error as error:
            launch.decline(config.model_path, "FreeToken", error)
        return stock(engine, config)

    module.Engine._init_offload_moe_cache = init_cache


def _take_over(module: ModuleType, engine: Any, config: Any) -> None:
    _check_settings(config)
    largest_graph = max(config.cuda_graph_bs or [config.cuda_graph_max_bs or 0])
    options = launch.options_over(_budget(module, engine, config), largest_graph)
    experts = ftgen.Experts(config.model_path, **{"device": engine.device.index} | options)
    _bind(sorted(module.iter_moe_layers(engine.model), key=lambda layer: layer.layer_id), experts)
    # The engine asks this after each step, replayed ones too.
    engine.cpu_moe_executor = SimpleNamespace(raise_if_unhealthy=experts.check)
    engine.ftgen_experts = experts
    launch.announce(config.model_path, experts)


def _check_settings(config: Any) -> None:
    """ftgen reads the checkpoint itself, so it must be what the engine believes it is."""
    architecture = config.hf_config.architectures[0]
    obstacles = {
        "ftgen does not share experts among FreeToken's tensor-parallel ranks": config.tp_info.size > 1,
        "--dummy-weight has no weights to read": config.use_dummy_weight,
        "--hf-overrides may change the experts": _changes_experts(config.hf_overrides),
        "both would apply the experts' scales of Gemma 4 in GGUF": "Gemma4" in architecture and "GGUF" in architecture,
    }
    launch.refuse_any(obstacles)


def _changes_experts(overrides: Any) -> bool:
    return any(
        _changes_experts(value) if key == "text_config" else not key.startswith(HARMLESS_OVERRIDES)
        for key, value in overrides.items()
    )


def _budget(module: ModuleType, engine: Any, config: Any) -> dict[str, int]:
    """The cache that the engine would have built. It then gives the KV cache what is left."""
    if config.moe_cache_mem is not None:
        return {"cache_bytes": config.moe_cache_mem}
    if config.moe_cache_size > 0 and not config.moe_cache_auto:
        return {"slots": config.moe_cache_size}
    page_bytes, fixed_bytes, page_tokens, fewest_tokens = engine._pool_cls.kv_cost(config)
    pages = config.num_page_override or -(-max(config.kv_reserve_tokens, fewest_tokens) // page_tokens)
    headroom = int((1 - config.memory_ratio) * engine._baseline_free)
    return {"reserve_bytes": headroom + fixed_bytes + module.state_pool_bytes(config) + pages * page_bytes}


def _bind(layers: list[Any], experts: ftgen.Experts) -> None:
    """FreeToken numbers only the layers that have experts."""
    theirs = [(layer.hidden_size, layer.intermediate_size, layer.num_experts, layer.top_k) for layer in layers]
    ours = [(layer.hidden, layer.intermediate, layer.experts, layer.top_k) for layer in experts.layers.values()]
    if theirs != ours:
        raise ftgen.Error("its expert layers are not those of the checkpoint")
    for layer, number in zip(layers, experts.layers, strict=True):
        # On the instance, because some models' classes override these.
        layer._decode_routed = layer._prefill_routed = partial(_step, experts, number)


def _step(experts: ftgen.Experts, number: int, x: Any, weights: Any, ids: Any) -> Any:
    return experts.forward(number, x, ids, weights)
