"""A checkpoint with the geometry of Qwen3.6-35B-A3B and random weights, whose experts are NVFP4 or FP8."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 32768
DENSE = ["lm_head", "*self_attn*", "*shared_expert*", "*mlp.gate"]
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": DENSE},
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


@dataclass(frozen=True)
class Geometry:
    layers: int = 8
    hidden: int = 2048
    width: int = 512
    experts: int = 256
    top_k: int = 8
    heads: int = 16
    # Without it, the architecture is Qwen3's.
    shared_expert: bool = True


def expert_matrix(kind: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    """Its products with unit inputs have about unit size."""
    codes = torch.empty(rows * columns // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
    if kind == "nvfp4":
        return {
            "weight": codes[: rows * columns // 2].reshape(rows, -1).clone(),
            "weight_scale": (torch.rand(rows, columns // 16) + 0.5).to(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(columns**-0.5 / 3),
            "input_scale": torch.tensor(1 / 256),
        }
    # Exponents from 8 to 11 give magnitudes from 2 to 30.
    weight = (codes & 0x9F | 0x40).view(torch.float8_e4m3fn).reshape(rows, columns)
    return {"weight": weight, "weight_scale_inv": (torch.rand(rows // 128, columns // 128) + 0.5) * columns**-0.5 / 13}


def layer_tensors(kind: str, size: Geometry) -> dict[str, torch.Tensor]:
    hidden, width, attended = size.hidden, size.width, size.heads * 256
    projections = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    matrices = {"mlp.gate": (size.experts, hidden)}
    matrices |= {"self_attn.q_proj": (attended, hidden), "self_attn.o_proj": (hidden, attended)}
    matrices |= {"self_attn.k_proj": (512, hidden), "self_attn.v_proj": (512, hidden)}
    if size.shared_expert:
        matrices |= {f"mlp.shared_expert.{name}": shape for name, shape in projections.items()}
        matrices |= {"mlp.shared_expert_gate": (1, hidden), "self_attn.q_proj": (2 * attended, hidden)}
    tensors = {f"{name}.weight": dense(*shape) for name, shape in matrices.items()}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": 256, "self_attn.k_norm": 256}
    tensors |= {f"{name}.weight": norm(count, size) for name, count in norms.items()}
    for expert in range(size.experts):
        for name, shape in projections.items():
            parts = expert_matrix(kind, *shape)
            tensors |= {f"mlp.experts.{expert}.{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def norm(count: int, size: Geometry) -> torch.Tensor:
    """Qwen3.5 adds one to these weights."""
    return torch.full([count], 0 if size.shared_expert else 1, dtype=torch.bfloat16)


def dense(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns).mul(columns**-0.5).bfloat16()


def write(folder: Path, kind: str, size: Geometry) -> None:
    """Every layer has full attention, where the real model has linear attention in three of four."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    # The tensors are too small for a team of threads.
    torch.set_num_threads(1)
    root = "model.language_model" if size.shared_expert else "model"
    ends = {
        f"{root}.embed_tokens.weight": torch.randn(VOCABULARY, size.hidden).bfloat16(),
        f"{root}.norm.weight": norm(size.hidden, size),
        "lm_head.weight": dense(VOCABULARY, size.hidden),
    }
    files: dict[str, str] = {}
    for layer in range(size.layers):
        prefix, file = f"{root}.layers.{layer}.", f"model-{layer:05}.safetensors"
        tensors = {prefix + name: tensor for name, tensor in layer_tensors(kind, size).items()}
        tensors |= {} if layer else ends
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    family: dict[str, Any] = {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "norm_topk_prob": True,
    }
    if size.shared_expert:
        family = {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]}
        family |= {"layer_types": ["full_attention"] * size.layers, "shared_expert_intermediate_size": size.width}
    dense_modules = [name.removesuffix(".weight").replace(root, "model") for name in files if ".experts." not in name]
    config = transformers.AutoConfig.for_model(
        **family,
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        hidden_size=size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=2,
        head_dim=256,
        num_experts=size.experts,
        num_experts_per_tok=size.top_k,
        moe_intermediate_size=size.width,
        max_position_embeddings=8192,
        quantization_config=QUANTIZATIONS[kind] | ({"modules_to_not_convert": dense_modules} if kind == "fp8" else {}),
    )
    config.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{word}": word for word in range(VOCABULARY)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
