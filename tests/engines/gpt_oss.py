"""A random gpt-oss whose experts are in MXFP4, as the released ones are."""

import json

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

DENSE = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def save(folder, **sizes):
    """Returns the same model in f32, with the experts as transformers decodes them."""
    config = transformers.AutoConfig.for_model("gpt_oss", architectures=["GptOssForCausalLM"], **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    tensors = {}
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = parameter.shape
            blocks = torch.randint(256, [experts, rows, columns // 32, 16], dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            parameter.copy_(convert_moe_packed_tensors(blocks, scales))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            tensors[name] = (parameter.normal_() if name.endswith("proj_bias") else parameter).bfloat16()
            parameter.copy_(tensors[name])
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": DENSE}
    settings = config.to_diff_dict() | {"dtype": "bfloat16", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))
    return model
