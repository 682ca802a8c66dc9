"""Loads a model as a worker of vLLM does, and runs its MoE blocks. It does not start ftgen.

    vllm_blocks.py MODEL INPUT OUTPUT SETTINGS RANKS

The wheel has no kernels for the CPU, so the rest of the engine cannot run here.
"""

import json
import sys

import torch

FREE = 20 << 30, 50 << 30, 100 << 30


def has_experts(module):
    return isinstance(getattr(module, "experts", None), torch.nn.Module)


def work(rank, ranks, folder, given, output, settings):
    # The parent needs none of these, and they take long to import.
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    type(current_platform).check_and_update_config = lambda *_: None
    load_general_plugins()
    arguments = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **settings)
    arguments.tensor_parallel_size, arguments.compilation_config.custom_ops = ranks, ["none"]
    config = arguments.create_engine_config()
    x = torch.load(given)
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(ranks, rank, f"file://{output}.ranks", rank, "gloo")
        initialize_model_parallel(ranks)
        cache_keys = [aot_compile_hash_factors(config)]
        model = get_model(vllm_config=config)
        cache_keys.append(aot_compile_hash_factors(config))
        blocks = []
        for block in filter(has_experts, model.modules()):
            with set_forward_context(None, config, num_tokens=len(x)):
                blocks.append(block(x.clone()))
    if rank == 0:
        parameters = [name for name, _ in model.named_parameters()]
        # Only a GPU makes the adapter ask this.
        left = [sys.modules["ftgen._engines.vllm_memory"].bytes_to_leave(config, free, 100 << 30) for free in FREE]
        torch.save({"blocks": blocks, "parameters": parameters, "cache_keys": cache_keys, "left": left}, output)


if __name__ == "__main__":
    folder, given, output, settings, ranks = sys.argv[1:]
    torch.multiprocessing.spawn(work, (int(ranks), folder, given, output, json.loads(settings)), int(ranks))
