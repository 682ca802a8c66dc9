"""transformers models whose routed experts run on ftgen. torch and transformers are imported on first use."""

from __future__ import annotations

import os
from typing import Any

from ftgen._errors import Error, InputError
from ftgen._experts import Experts

# Keywords that belong to `from_pretrained`; the others are ftgen's.
_FILE_KEYWORDS = ("revision", "cache_dir", "token", "local_files_only")
_MODEL_KEYWORDS = ("dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "device_map", "max_memory")


def load(
    path: str | os.PathLike[str],
    *,
    gguf: str | os.PathLike[str] | None = None,
    device: Any = None,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a language model from a folder, a hub id or a GGUF file. torch never holds its routed experts.

    `gguf` names a GGUF file of the same model to take the experts from. `device` or `device_map` says where the other
    weights go: by default the GPU, unless the backend is `cpu`. `dtype`, `attn_implementation`, `trust_remote_code`,
    `revision`, `cache_dir` and `token` go to transformers, and other keywords to `Experts`, which the model has as
    `ftgen_experts`. `model_class` is the model's class in transformers: by default the one that generates from text.
    """
    import torch

    from ftgen._checkpoint import Checkpoint
    from ftgen._transformers import attach, expert_cards, load_without_experts

    def take(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name in names if (value := options.pop(name, None)) is not None}

    checkpoint, keywords = Checkpoint(os.fspath(path), take(_FILE_KEYWORDS)), take(_MODEL_KEYWORDS)
    if device is not None and "device_map" in keywords:
        raise InputError("give device or device_map, not both")
    if options.get("adapter") not in (None, "none"):
        raise InputError("an adapter changes more than the experts; merge it with PEFT's merge_and_unload first")
    # The other weights go first, since the GPU's expert cache takes most of the memory that is left.
    model = load_without_experts(checkpoint, model_class, keywords, needs_no_experts=bool(gguf))
    if "device_map" not in keywords:
        on_gpu = options.get("backend") != "cpu" and torch.cuda.is_available()
        model = model.to(device if device is not None else "cuda" if on_gpu else "cpu")
    if cards := expert_cards(model):
        options |= {"devices": cards} if len(set(cards)) > 1 else {"device": cards[0]}
    elif not {"threads", "cores", "rank"} & set(options):
        options.setdefault("openmp", True)  # torch's threads would else spin on the cores that ftgen's need
    experts = Experts(gguf or checkpoint.for_ftgen(), **options)
    if gguf or checkpoint.is_gguf:
        _apply_expert_scales_once(model, gguf or path)
    # transformers misreads the experts' width in some GGUF files, and a file's own experts cannot be another model's.
    attach(model, experts, check_width=bool(gguf) or not checkpoint.is_gguf)
    return model


def _apply_expert_scales_once(model: Any, gguf: str | os.PathLike[str]) -> None:
    """Gemma 4 scales each expert in its router, but its GGUF files do so in the experts' down matrices."""
    for name, parameter in model.named_parameters():
        if name.endswith("router.per_expert_scale"):
            if not _is_gguf(os.fspath(gguf)):
                raise Error(f"{os.fspath(gguf)} is no GGUF file, so it is unknown whether it has the router's scales")
            parameter.data.fill_(1)


def _is_gguf(name: str) -> bool:
    """For a model that has opened."""
    if os.path.isdir(name):
        return not any(file.endswith(".safetensors") for file in os.listdir(name))
    if not os.path.exists(name):
        return name.endswith(".gguf") or ":" in name.rpartition("/")[2]
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF"
