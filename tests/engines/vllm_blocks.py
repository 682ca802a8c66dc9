"""Loads a model as a worker of vLLM does, and runs its MoE blocks. It does not start ftgen.

    vllm_blocks.py MODEL INPUT OUTPUT SETTINGS RANKS

The wheel has no kernels for the CPU, so the rest of the engine cannot run here.
"""

import json
import sys

import pytest
import torch

FREE = 20 << 30, 50 << 30, 100 << 30


def has_experts(module):
    return isinstance(getattr(module, "experts", None), torch.nn.Module)


def complete_the_cpus_collectives():
    """Data parallelism needs these two. The ranks here have equally many tokens."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator as Ranks

    Ranks.all_gatherv = lambda ranks, tensors, dim, sizes: [ranks.all_gather(tensor, dim) for tensor in tensors]
    Ranks.reduce_scatterv = lambda ranks, x, dim, sizes: ranks.all_reduce(x).split(sizes, dim)[ranks.rank_in_group]


def work(rank, ranks, folder, given, output, settings):
    # The parent needs none of these, and they take long to import.
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model, get_model_loader
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    type(current_platform).check_and_update_config = lambda *_: None
    complete_the_cpus_collectives()
    load_general_plugins()
    arguments = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **settings)
    in_replica = ranks // arguments.data_parallel_size
    arguments.tensor_parallel_size, arguments.compilation_config.custom_ops = in_replica, ["none"]
    config = arguments.create_engine_config()
    replica = config.parallel_config.data_parallel_rank = rank // in_replica
    # Each data-parallel replica has tokens of its own.
    x = torch.load(given).roll(replica, 1)
    torch.distributed.init_process_group("gloo", f"file://{output}.ranks", world_size=ranks, rank=rank)
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(in_replica, rank % in_replica, local_rank=rank, backend="gloo")
        initialize_model_parallel(in_replica)
        cache_keys = [aot_compile_hash_factors(config)]
        model = get_model(vllm_config=config)
        cache_keys.append(aot_compile_hash_factors(config))
        blocks = []
        for block in filter(has_experts, model.modules()):
            with set_forward_context(None, config, num_tokens=len(x)):
                # The blocks of transformers' own models take a batch of sequences.
                blocks.append(block(x.clone()[None] if config.model_config.using_transformers_backend() else x.clone()))
        # The experts would keep their old weights.
        with pytest.raises(Exception, match="cannot replace"):
            get_model_loader(config.load_config).reload_model(config, config.model_config, model)
    # Only a GPU makes the adapter ask for its share of the cores, and of the memory.
    assert sys.modules["ftgen._engines.vllm_loader"].rank_on_this_host() == (rank, ranks)
    if rank == 0:
        parameters = [name for name, _ in model.named_parameters()]
        left = [sys.modules["ftgen._engines.vllm_memory"].bytes_to_leave(config, free, 100 << 30) for free in FREE]
        torch.save({"blocks": blocks, "parameters": parameters, "cache_keys": cache_keys, "left": left}, output)


if __name__ == "__main__":
    folder, given, output, settings, ranks = sys.argv[1:]
    torch.multiprocessing.spawn(work, (int(ranks), folder, given, output, json.loads(settings)), int(ranks))
