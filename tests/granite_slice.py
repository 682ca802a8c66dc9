"""Writes a few real experts of one Granite layer as a checkpoint of their own, small enough to copy to a GPU host.

The layer becomes layer 0. Layer 5 is the default because its activations are the model's largest.
"""

import argparse
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layer", type=int, default=5)
    parser.add_argument("--experts", type=int, default=12)
    arguments = parser.parse_args()

    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as weights:
        tensors = {
            f"model.layers.0.{name}": weights.get_slice(f"model.layers.{arguments.layer}.{name}")[: arguments.experts]
            for name in ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"]
        }
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    top_k = min(config["num_experts_per_tok"], arguments.experts)
    config.update(num_hidden_layers=1, num_local_experts=arguments.experts, num_experts_per_tok=top_k)

    arguments.folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, arguments.folder / "model.safetensors")
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    main()
