#!/usr/bin/env python3
"""Records a real model's routes, for `ftgen bench --trace`. The model writes its own texts, so that none is needed.

A layer's `guess` is what its router makes of the input of the layer before it.
"""

import argparse
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

REQUESTS = (
    "Write a long story about a lighthouse keeper.",
    "Write a Python module that parses and evaluates arithmetic, with comments and tests.",
    "Explain at length how vaccines train the immune system.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="a safetensors file")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=512, help="for each of three texts")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    blocks: list[Any] = [module for module in model.modules() if hasattr(module, "experts")]
    routers = [(block.router if hasattr(block, "router") else block.gate).weight for block in blocks]
    calls: dict[str, list[torch.Tensor]] = {"ids": [], "guess": []}
    inputs: list[torch.Tensor] = []

    def record(_: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        (x, ids), layer = given[:2], len(calls["ids"]) % len(blocks)
        guess = (inputs[0] @ routers[layer].T).topk(ids.shape[-1]).indices if layer else torch.full_like(ids, -1)
        inputs[:] = [x]
        calls["ids"].append(ids)
        calls["guess"].append(guess)

    for block in blocks:
        block.experts.register_forward_pre_hook(record)

    torch.manual_seed(0)
    chats = [[{"role": "user", "content": request}] for request in REQUESTS]
    prompts: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    count = arguments.tokens + 1  # the first comes from the prompt
    model.generate(**prompts, min_new_tokens=count, max_new_tokens=count, do_sample=True, temperature=0.8)
    trace = {}
    for name, steps in calls.items():
        ids = torch.stack(steps[len(blocks) :]).reshape(arguments.tokens, len(blocks), len(REQUESTS), -1)
        trace[name] = ids.permute(2, 0, 1, 3).flatten(0, 1).short().contiguous()
    save_file(trace, arguments.output)


if __name__ == "__main__":
    main()
