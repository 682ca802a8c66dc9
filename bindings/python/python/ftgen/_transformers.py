"""Puts ftgen in the place of a transformers model's expert modules."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from ftgen._checkpoint import EXPERT_TENSORS, Checkpoint, adapter_refusal, is_expert_s
from ftgen._errors import Error, InputError
from ftgen._experts import Experts

EXPERT_MODULE = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:\w+\.)?experts$")
# ftgen runs the main stack alone.
OTHER_STACKS = re.compile(r"vision|visual|audio|talker|mtp")
# Their routers name one expert past the last to mean none.
SKIPPING_KINDS = ("LongcatFlashExperts", "ZayaExperts")
SCALE_TENSOR = re.compile(r"\.(weight_scale\w*|weight_global_scale|qweight|qzeros|scales)$")
AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


class RoutedExperts(torch.nn.Module):
    """Has the signature of transformers' expert modules, and no parameters."""

    runtime: Experts

    def __init__(self, layer: int, down_weights: int | None, no_expert: int | None) -> None:
        super().__init__()
        self.layer, self.down_weights, self.no_expert = layer, down_weights, no_expert

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if self.no_expert is not None:
            top_k_index = top_k_index.masked_fill(top_k_index >= self.no_expert, -1)
        return self.runtime.forward(self.layer, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return f"layer={self.layer}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        """PEFT loads an adapter without `strict`, which would drop these."""
        if any(name.startswith(prefix) for name in state_dict):
            raise adapter_refusal()


def load_without_experts(checkpoint: Checkpoint, kind: Any, keywords: dict[str, Any], needs_no_experts: bool) -> Any:
    """`needs_no_experts` says that they come from elsewhere, so their shards may be absent."""
    if checkpoint.is_gguf:
        folder, name = os.path.split(os.path.abspath(checkpoint.path))
        try:
            with _gguf_experts_hidden():
                return _load(folder, kind, keywords | {"gguf_file": name})
        except (ValueError, NotImplementedError) as error:
            advice = "pass the model's folder or hub id, with this file as `gguf=`"
            raise Error(f"transformers cannot read {checkpoint.path} ({error}); {advice}") from error
    checkpoint.refuse_adapter_of_experts()
    keywords = keywords | checkpoint.keywords
    if not _has_quantizer(_config(checkpoint.path, keywords)):
        _refuse_dropped_scales(checkpoint.weight_map())
    if not needs_no_experts or len(set(checkpoint.weight_map().values())) < 2:
        return _load(checkpoint.path, kind, keywords)
    with tempfile.TemporaryDirectory() as view:
        checkpoint.link_without_experts(Path(view))
        model = _load(view, kind, keywords)
    model.name_or_path = model.config.name_or_path = checkpoint.path
    return model


def _gguf_experts_hidden() -> AbstractContextManager[Any]:
    """transformers decodes every tensor that its reader lists, whether or not the model has a place for it."""
    import gguf

    class Reader(gguf.GGUFReader):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.tensors = [tensor for tensor in self.tensors if "_exps." not in tensor.name]

    return mock.patch("gguf.GGUFReader", Reader)


def _config(path: str, keywords: dict[str, Any]) -> Any:
    own = ("revision", "cache_dir", "token", "local_files_only", "trust_remote_code", "gguf_file")
    return transformers.AutoConfig.from_pretrained(path, **{name: keywords[name] for name in own if name in keywords})


def _has_quantizer(config: Any) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return method in AUTO_QUANTIZER_MAPPING


def _refuse_dropped_scales(names: Iterable[str]) -> None:
    """transformers skips a quantization that it does not know, such as ModelOpt's, and takes the codes for weights."""
    for name in names:
        if SCALE_TENSOR.search(name) and not is_expert_s(name):
            raise Error(
                f"weights outside the experts are quantized in a way that transformers does not read, such as {name}. "
                "Load the unquantized model, and pass this checkpoint as `gguf=` to take only the experts from it"
            )


def _model_class(config: Any, trust_remote_code: Any) -> Any:
    for auto in [getattr(transformers, name) for name in AUTO_CLASSES if hasattr(transformers, name)]:
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", {}):
            with torch.device("meta"):
                return type(auto.from_config(config, trust_remote_code=trust_remote_code))
    named = [getattr(transformers, name) for name in config.architectures or [] if hasattr(transformers, name)]
    if not named:
        raise Error(f"transformers has no model class for {config.model_type}")
    return named[0]


def _load(path: str, kind: Any, keywords: dict[str, Any]) -> Any:
    """Swaps the modules while the model is still empty, so that their weights are never read."""
    original = kind or _model_class(_config(path, keywords), keywords.get("trust_remote_code"))
    if transformers.PreTrainedModel not in getattr(original, "__mro__", ()):
        raise InputError(f"model_class must be one model's own class, such as Qwen3MoeForCausalLM, not {kind!r}")

    def initialize(model: Any, *arguments: Any, **more: Any) -> None:
        original.__init__(model, *arguments, **more)
        replace_experts(model)
        _untie_experts(model)
        ignored = model._keys_to_ignore_on_load_unexpected or []
        model._keys_to_ignore_on_load_unexpected = {*ignored, *EXPERT_TENSORS}

    # transformers finds a model's weight conversions and abilities by its class's name and module.
    derived: Any = type(original.__name__, (original,), {"__init__": initialize, "__module__": original.__module__})
    model = derived.from_pretrained(path, **keywords)
    model.__class__ = original
    replace_experts(model)  # a quantizer may have put its own modules there
    return model


def _untie_experts(model: Any) -> None:
    """DiffusionGemma has two stacks of layers with the same weights, so both can use ftgen's experts."""
    tied = model.all_tied_weights_keys
    layers = [module.layer for module in model.modules() if isinstance(module, RoutedExperts)]
    if len(set(layers)) < len(layers) and not any(map(is_expert_s, tied)):
        raise Error("the model has two stacks of layers, each with experts of its own")
    model.all_tied_weights_keys = {name: source for name, source in tied.items() if not is_expert_s(name)}


def replace_experts(model: Any) -> None:
    for name, module in list(model.named_modules()):
        match, kind = EXPERT_MODULE.search(name), type(module).__name__
        if not match or OTHER_STACKS.search(name) or isinstance(module, RoutedExperts):
            continue
        if getattr(module, "has_post_expert_norm", False):
            raise Error(f"{kind} normalizes each expert's output, which ftgen does not do")
        block = model.get_submodule(name.removesuffix(".experts"))
        if kind == "Qwen3OmniMoeThinkerTextExperts":
            # transformers would initialize the experts' weights through their block.
            block._is_hf_initialized = True
        elif kind == "Llama4TextExperts":
            block.forward = llama4_forward.__get__(block)
        elif not hasattr(module, "has_gate") and "Experts" not in kind:
            raise Error(f"{name} is a {kind}, which does not follow transformers' interface for experts")
        down = getattr(module, "down_proj", None)
        unquantized = isinstance(down, torch.Tensor) and down.is_meta
        down_weights = module.down_proj.numel() if unquantized else None
        no_expert = module.num_experts if kind in SKIPPING_KINDS else None
        model.set_submodule(name, RoutedExperts(int(match[1]), down_weights, no_expert))


def expert_cards(model: Any) -> list[int] | None:
    """For each expert layer, the GPU that runs its block. A block on the CPU sends its steps to the first GPU."""
    cards: dict[int, int | None] = {}
    for name, module in model.named_modules():
        if isinstance(module, RoutedExperts):
            block = model.get_submodule(name.removesuffix(".experts"))
            own = {weight.device.index for weight in block.parameters() if weight.device.type == "cuda"}
            if len(own) > 1:
                raise Error(f"device_map spreads the block around {name} over several GPUs")
            cards[module.layer] = own.pop() if own else None
    used = [card for card in cards.values() if card is not None]
    return [used[0] if card is None else card for _, card in sorted(cards.items())] if used else None


def attach(model: Any, experts: Experts, check_width: bool) -> None:
    modules = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    numbers = sorted({module.layer for module in modules})
    if numbers != list(experts.layers):
        raise Error(f"the experts are of another model: they are in layers {list(experts.layers)}, not {numbers}")
    for module in modules:
        layer = experts.layers[module.layer]
        if check_width and module.down_weights not in (None, layer.experts * layer.hidden * layer.intermediate):
            raise Error(f"the experts are of another model: {layer} does not have {module.down_weights} down weights")
        module.runtime = experts
    model.ftgen_experts = experts
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            vars(part).update(save_pretrained=_refuse_saving, load_adapter=partial(_load_adapter, part))


def _refuse_saving(*_: Any, **__: Any) -> None:
    raise Error("the model cannot be saved: torch does not hold its experts, so the checkpoint would lack them")


def _load_adapter(model: Any, peft_model_id: Any = None, *arguments: Any, **keywords: Any) -> Any:
    if peft_model_id is not None:
        where: dict[str, Any] = {
            name: keywords[name] for name in ("revision", "token", "cache_dir") if name in keywords
        }
        Checkpoint(os.fspath(peft_model_id), where).refuse_adapter_of_experts()
    if any(map(is_expert_s, keywords.get("adapter_state_dict") or {})):
        raise adapter_refusal()
    return type(model).load_adapter(model, peft_model_id, *arguments, **keywords)


def llama4_forward(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4's block gives its experts every token, scaled by a dense score, instead of routes."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits
