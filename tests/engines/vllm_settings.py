"""Whether ftgen would serve a model, for each pair of vLLM's settings and variables.

vllm_settings.py MODEL INPUT OUTPUT
"""

import os
import sys
from unittest import mock

import torch
from ftgen._engines.vllm_loader import can_serve
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

folder, given, output = sys.argv[1:]
type(current_platform).check_and_update_config = lambda *_: None
served = []
for settings, variables in torch.load(given):
    with mock.patch.dict(os.environ, variables):
        served.append(can_serve(EngineArgs(folder, skip_tokenizer_init=True, **settings).create_engine_config()))
torch.save(served, output)
