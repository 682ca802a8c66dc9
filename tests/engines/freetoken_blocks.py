"""Builds and loads a model by the methods of FreeToken's engine, and runs its expert layers. It knows nothing of ftgen.

    freetoken_blocks.py MODEL INPUT OUTPUT SETTINGS

The engine's constructor and its router need a GPU, so they cannot run here.
"""

import json
import sys
from types import SimpleNamespace

import torch
from freetoken.core import Context, set_global_ctx
from freetoken.distributed import DistributedInfo, set_tp_info
from freetoken.engine import engine as module
from freetoken.engine.config import EngineConfig

folder, given, output, settings = sys.argv[1:]
set_tp_info(rank=0, size=1)
settings = {"moe_strategy": "offload", "attention_backend": "triton"} | json.loads(settings)
config = EngineConfig(folder, DistributedInfo(0, 1), torch.bfloat16, **settings)
module._adjust_config(config)
engine = module.Engine.__new__(module.Engine)
engine.device, engine.ctx, engine._baseline_free = torch.device("cpu"), Context(1), 1 << 30
engine._pool_cls = module.resolve_pool_class(config.model_config)
set_global_ctx(engine.ctx)
module.set_rope_device(engine.device)
with torch.device("meta"), module.torch_dtype(config.dtype):
    engine.model = module.create_model(config.model_config)
engine._load_weights(config)
engine._init_offload_moe_cache(config)

x, ids, weights = torch.load(given)
outputs = []
for is_prefill in (False, True):
    with engine.ctx.forward_batch(SimpleNamespace(is_prefill=is_prefill)):
        outputs.append([layer.routed_forward(x, weights, ids) for layer in module.iter_moe_layers(engine.model)])
engine.cpu_moe_executor.raise_if_unhealthy()
torch.save({"outputs": outputs, "parameters": list(engine.model.state_dict())}, output)
