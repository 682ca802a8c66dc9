"""A checkpoint's files, found as transformers finds them."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils.hub import cached_file

from ftgen._errors import Error

# The names of expert tensors, as they are stored and as transformers converts them.
EXPERT_TENSORS = [
    r"\.experts\.(?!e_score)",
    r"\.block_sparse_moe\.(input|output)_linear\.",
    r"\.moe\.(gate|up|down)_proj\.",
]
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
QUANTIZATION_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"]


def is_expert_s(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in EXPERT_TENSORS)


def _names_in(file: str) -> list[str]:
    with safe_open(file, "pt") as tensors:
        return list(tensors.keys())


class Checkpoint:
    """`keywords` are those that say where its files are."""

    def __init__(self, path: str, keywords: dict[str, Any]) -> None:
        self.path, self.keywords, self.is_gguf = path, keywords, os.path.isfile(path)

    def file(self, name: str) -> str | None:
        """Downloads it if need be."""
        if self.is_gguf:
            return None
        return cached_file(self.path, name, _raise_exceptions_for_missing_entries=False, **self.keywords)

    def weight_map(self) -> dict[str, str]:
        """Each tensor's shard."""
        if single := self.file(SINGLE):
            return dict.fromkeys(_names_in(single), SINGLE)
        index = self.file(INDEX)
        return json.loads(Path(index).read_bytes())["weight_map"] if index else {}

    def for_ftgen(self) -> str:
        """The files that transformers has read, so that both take one revision from one cache."""
        if os.path.exists(self.path):
            return self.path
        for name in QUANTIZATION_FILES:
            self.file(name)
        return os.path.dirname(self.file("config.json") or "")

    def link_without_experts(self, folder: Path) -> None:
        """Makes `folder` this checkpoint without the shards that hold only experts, which then need not exist."""
        kept = {name: shard for name, shard in self.weight_map().items() if not is_expert_s(name)}
        files = [self.file(name) for name in ["config.json", "generation_config.json", *sorted(set(kept.values()))]]
        for file in Path(files[0] or "").parent.iterdir():
            if file.name != INDEX:
                (folder / file.name).symlink_to(file.absolute())
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": kept}))

    def refuse_adapter_of_experts(self) -> None:
        """For the folder of a PEFT adapter, or of a model that may have one."""
        if not self.file("adapter_config.json"):
            return
        weights = self.file("adapter_model.safetensors")
        if weights is None or any(map(is_expert_s, _names_in(weights))):
            raise adapter_refusal()


def adapter_refusal() -> Error:
    return Error(
        "the adapter changes the routed experts, which torch does not hold; merge it with merge_and_unload first"
    )
