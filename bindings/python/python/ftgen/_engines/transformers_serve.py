"""`ftgen exec -- transformers serve`. The server has no plug-ins, so this replaces its private method that loads."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import ftgen
from ftgen._engines import launch


def adapt(model_manager: ModuleType) -> None:
    if not launch.is_known("transformers", sys.modules["transformers"].__version__, "5.27"):
        return
    stock = model_manager.ModelLoader._load_model

    def load_model(loader: Any, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        path, revision, gguf_file = model_manager.parse_model_id(model_id)
        options = launch.options() | dict(revision=revision, dtype=loader.dtype, device_map=loader.device)
        options |= dict(attn_implementation=loader.attn_implementation, trust_remote_code=loader.trust_remote_code)
        try:
            if gguf_file or loader.get_quantization_config():
                raise ftgen.Error("ftgen serves neither a GGUF file nor --quantization under transformers")
            model = ftgen.hf.load(path, **options)
        except ftgen.Error as error:
            launch.decline(path, "transformers", error)
            return stock(loader, model_id, *arguments, **keywords)
        launch.announce(path, model.ftgen_experts)
        return model

    model_manager.ModelLoader._load_model = load_model
