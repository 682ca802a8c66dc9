"""Puts ftgen in the place of a transformers model's expert modules."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from ftgen._errors import Error
from ftgen._experts import Experts

# The checkpoint's expert tensors, under their stored names and under those that transformers converts them to.
EXPERT_TENSORS = [r"\.experts\.", r"\.block_sparse_moe\.(input|output)_linear\."]
EXPERT_MODULE = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:\w+\.)?experts$")


class RoutedExperts(torch.nn.Module):
    """Has the signature of transformers' expert modules, and no parameters."""

    runtime: Experts

    def __init__(self, layer: int, down_weights: int | None) -> None:
        super().__init__()
        self.layer, self.down_weights = layer, down_weights

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return self.runtime.forward(self.layer, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return f"layer={self.layer}"


def load_without_experts(path: str, keywords: dict[str, Any]) -> Any:
    """Swaps the modules while the model is still empty, so that their weights are never read."""
    config_keywords = {name: keywords[name] for name in ("revision", "trust_remote_code") if name in keywords}
    config = transformers.AutoConfig.from_pretrained(path, **config_keywords)
    with torch.device("meta"):
        original: Any = type(transformers.AutoModelForCausalLM.from_config(config))

    def initialize(model: Any, *arguments: Any, **more: Any) -> None:
        original.__init__(model, *arguments, **more)
        replace_experts(model)
        ignored = model._keys_to_ignore_on_load_unexpected or []
        model._keys_to_ignore_on_load_unexpected = {*ignored, *EXPERT_TENSORS}

    # transformers finds a model's weight conversions and abilities by its class's name and module.
    derived: Any = type(original.__name__, (original,), {"__init__": initialize, "__module__": original.__module__})
    model = derived.from_pretrained(path, **keywords)
    model.__class__ = original
    replace_experts(model)  # a quantizer may have put its own modules there
    return model


def replace_experts(model: Any) -> None:
    for name, module in list(model.named_modules()):
        match, kind = EXPERT_MODULE.search(name), type(module).__name__
        if not match or isinstance(module, RoutedExperts):
            continue
        if getattr(module, "has_post_expert_norm", False):
            raise Error(f"{kind} normalizes each expert's output, which ftgen does not do")
        if kind == "Llama4TextExperts":
            block = model.get_submodule(name.removesuffix(".experts"))
            block.forward = llama4_forward.__get__(block)
        elif not hasattr(module, "has_gate") and "Experts" not in kind:
            raise Error(f"{name} is a {kind}, which does not follow transformers' interface for experts")
        down = getattr(module, "down_proj", None)
        unquantized = isinstance(down, torch.Tensor) and down.is_meta
        model.set_submodule(name, RoutedExperts(int(match[1]), module.down_proj.numel() if unquantized else None))


def attach(model: Any, experts: Experts) -> None:
    modules = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    numbers = [module.layer for module in modules]
    if numbers != list(experts.layers):
        raise Error(f"the experts are of another model: they are in layers {list(experts.layers)}, not {numbers}")
    for module in modules:
        layer = experts.layers[module.layer]
        if module.down_weights not in (None, layer.experts * layer.hidden * layer.intermediate):
            raise Error(f"the experts are of another model: {layer} does not have {module.down_weights} down weights")
        module.runtime = experts
    model.ftgen_experts = experts


def llama4_forward(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4's block gives its experts every token, scaled by a dense score, instead of routes."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits
