"""The GPU memory that vLLM needs beside ftgen's cache."""

from __future__ import annotations

from typing import Any

from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from ftgen._engines.budget import FIXED_BYTES, step_bytes

IMAGE_ENCODER_BYTES = 2 << 30
# vLLM keeps a step's peak free, and three quarters of that again.
PEAKS_KEPT = 1.75


def bytes_to_leave(config: Any, free_before_model: int, total: int) -> int:
    """vLLM gives its KV cache what is left. Unless told a size, that is room for one sequence of the full length."""
    cache, model, limits = config.cache_config, config.model_config, config.scheduler_config
    one_sequence = sum(layer.max_memory_usage_bytes(config) for layer in get_kv_cache_layer_configs(config).values())
    not_granted = max(0, free_before_model - cache.resolved_gpu_memory_utilization * total)
    step = step_bytes(
        limits.max_num_seqs, model.get_vocab_size(), limits.max_num_batched_tokens, model.get_hidden_size()
    )
    peak = max(step, IMAGE_ENCODER_BYTES if model.is_multimodal_model else 0)
    return int(not_granted + (cache.kv_cache_memory_bytes or one_sequence) + FIXED_BYTES + PEAKS_KEPT * peak)
