"""`ftgen exec -- transformers serve`. The server has no plug-ins, so this replaces its private method that loads."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import ftgen
from ftgen._engines import launch
from ftgen._engines.budget import FIXED_BYTES, step_bytes

# Most models could take far longer requests, whose KV cache would leave the experts no room.
USUAL_LENGTH = 8192
# The defaults of continuous batching.
BATCH_TOKENS, BATCH_SEQUENCES, BATCH_SHARE = 8192, 1024, 0.9
# What the estimate needs of a configuration.
SIZES = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"


def adapt(model_manager: ModuleType) -> None:
    if not launch.is_known("transformers", sys.modules["transformers"].__version__, "5.27"):
        return
    stock, stock_start = model_manager.ModelLoader._load_model, model_manager.EngineClient.start_process

    def start_process(model: str, loader: Any, generation_state: Any, *arguments: Any, **keywords: Any) -> Any:
        # The loader travels to the model's process.
        loader.ftgen_settings = generation_state
        return stock_start(model, loader, generation_state, *arguments, **keywords)

    def load_model(loader: Any, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        path, revision, gguf_file = model_manager.parse_model_id(model_id)
        options = dict(revision=revision, dtype=loader.dtype, device_map=loader.device)
        options |= dict(attn_implementation=loader.attn_implementation, trust_remote_code=loader.trust_remote_code)
        try:
            if gguf_file or loader.get_quantization_config():
                raise ftgen.Error("ftgen serves neither a GGUF file nor --quantization under transformers")
            budget = _budget(loader.load_config(model_id)[0], loader.ftgen_settings)
            model = ftgen.hf.load(path, **launch.options_over(budget) | options)
        except ftgen.Error as error:
            launch.decline(path, "transformers", error)
            return stock(loader, model_id, *arguments, **keywords)
        launch.announce(path, model.ftgen_experts)
        return model

    model_manager.ModelLoader._load_model = load_model
    model_manager.EngineClient.start_process = staticmethod(start_process)


def _budget(config: Any, settings: Any) -> dict[str, int]:
    """Every model comes here, also those of other kinds, which ftgen is about to decline."""
    has_sizes = all(hasattr(config.get_text_config(), name) for name in SIZES)
    return {"reserve_bytes": bytes_to_leave(config, settings)} if has_sizes else {}


def bytes_to_leave(config: Any, settings: Any) -> int:
    """Room for the server's steps, and for the KV cache of one request or of `--cb-num-blocks`."""
    text = config.get_text_config()
    length = settings.max_model_len or min(settings.context_length(config) or USUAL_LENGTH, USUAL_LENGTH)
    kept, sequences, tokens, share = length, 1, length, 1.0
    if settings._continuous_batching:
        given = settings.cb_config or sys.modules["transformers"].ContinuousBatchingConfig()
        kept = given.num_blocks * given.page_size if given.num_blocks else length
        tokens, share = given.max_batch_tokens or BATCH_TOKENS, given.max_memory_percent or BATCH_SHARE
        sequences = min(tokens, BATCH_SEQUENCES)
    step = step_bytes(sequences, text.vocab_size, tokens, text.hidden_size)
    return int((kept * _kv_bytes_per_token(text) + step) / share) + FIXED_BYTES


def _kv_bytes_per_token(text: Any) -> Any:
    """As if every layer kept all keys and values in 16 bits."""
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return 4 * text.num_hidden_layers * heads * width
