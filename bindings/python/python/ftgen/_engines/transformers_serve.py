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
            if gguf_file or loader.get_quantization_config() or model_manager.decision_model_class(model_id):
                raise ftgen.Error("ftgen serves no GGUF file, --quantization or decision head under transformers")
            config = loader.load_config(model_id)[0]
            budget = {"reserve_bytes": bytes_to_leave(config, loader.ftgen_settings)}
            model = ftgen.hf.load(path, model_class=_servers_class(config), **launch.options_over(budget) | options)
        except ftgen.Error as error:
            launch.decline(path, "transformers", error)
            return stock(loader, model_id, *arguments, **keywords)
        launch.announce(path, model.ftgen_experts)
        return model

    model_manager.ModelLoader._load_model = load_model
    model_manager.EngineClient.start_process = staticmethod(start_process)


def _servers_class(config: Any) -> Any:
    """The server prepares inputs for this class, and a model for text alone would refuse a multimodal one's."""
    transformers = sys.modules["transformers"]
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    return getattr(transformers, config.architectures[0], None) if config.architectures else None


def bytes_to_leave(config: Any, settings: Any) -> int:
    """Room for the server's steps, and for the KV cache of one request or of `--cb-num-blocks`."""
    # Models of every kind come here. This refuses those that ftgen does not serve, which may lack the sizes below.
    ftgen.Handover(config.to_dict(), **launch.options())
    text = config.get_text_config()
    length = settings.max_model_len or min(settings.context_length(config) or USUAL_LENGTH, USUAL_LENGTH)
    kept, sequences, tokens, share = length, 1, length, 1.0
    if settings._continuous_batching:
        given = settings.cb_config or sys.modules["transformers"].ContinuousBatchingConfig()
        kept = given.num_blocks * given.page_size if given.num_blocks else length
        tokens, share = given.max_batch_tokens or BATCH_TOKENS, given.max_memory_percent or BATCH_SHARE
        sequences = min(tokens, BATCH_SEQUENCES)
    step = step_bytes(sequences, text.vocab_size, tokens, text.hidden_size)
    return int((kept * sum(map(_kv_bytes_per_token, text.per_layer_config)) + step) / share) + FIXED_BYTES


def _kv_bytes_per_token(layer: Any) -> Any:
    """As if it kept all keys and values in 16 bits."""
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    width = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return 4 * heads * width
