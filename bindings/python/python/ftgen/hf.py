"""transformers models whose routed experts run on ftgen. torch and transformers are imported on first use."""

from __future__ import annotations

import os
from typing import Any

from ftgen._errors import Error
from ftgen._experts import Experts

# Keywords that belong to `from_pretrained`; the others are ftgen's.
_TRANSFORMERS_KEYWORDS = ("dtype", "torch_dtype", "attn_implementation", "trust_remote_code")


def load(
    path: str | os.PathLike[str],
    *,
    gguf: str | os.PathLike[str] | None = None,
    device: Any = None,
    **options: Any,
) -> Any:
    """Loads a causal language model from a folder or a hub id. torch never holds its routed experts.

    `gguf` names a GGUF file of the same model to take the experts from. `device` is where the other weights
    go: by default the GPU, unless the backend is `cpu`. `dtype`, `attn_implementation` and
    `trust_remote_code` go to transformers, and other keywords to `Experts`, which the model has as `ftgen_experts`.
    """
    import torch

    from ftgen._transformers import attach, load_without_experts

    keywords = {name: options.pop(name) for name in _TRANSFORMERS_KEYWORDS if name in options}
    if revision := options.pop("revision", None):
        keywords["revision"] = revision
    on_gpu = options.get("backend") != "cpu" and torch.cuda.is_available()
    place = torch.device(device if device is not None else "cuda" if on_gpu else "cpu")
    if place.type == "cuda":
        options["device"] = torch.cuda.current_device() if place.index is None else place.index
    elif not {"threads", "cores", "rank"} & set(options):
        options.setdefault("openmp", True)  # torch's threads would else spin on the cores that ftgen's need
    # The other weights go first, since the GPU's expert cache takes most of the memory that is left.
    model = load_without_experts(os.fspath(path), keywords).to(place)
    if gguf:
        _apply_expert_scales_once(model, gguf)
    attach(model, Experts(gguf or path, revision=None if gguf else revision, **options))
    return model


def _apply_expert_scales_once(model: Any, gguf: str | os.PathLike[str]) -> None:
    """Gemma 4 scales each expert in its router, but its GGUF files do so in the experts' down matrices."""
    for name, parameter in model.named_parameters():
        if name.endswith("router.per_expert_scale"):
            with open(gguf, "rb") as file:
                if file.read(4) != b"GGUF":
                    raise Error(
                        f"{os.fspath(gguf)} is no GGUF file, so it is unknown whether it has the router's scales"
                    )
            parameter.data.fill_(1)
