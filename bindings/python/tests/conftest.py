import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers

FTGEN = os.environ.get("FTGEN_BIN", Path(__file__).parents[3] / "target/debug/ftgen")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def save_model(folder, model_type, seed=0, **settings):
    """Saves a random bf16 model whose experts matter as much as its attention."""
    torch.manual_seed(seed)
    common = dict(vocab_size=257, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    config = transformers.AutoConfig.for_model(model_type, **{**common, "initializer_range": 0.08, **settings})
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


def relative_error(got, want):
    got, want = (torch.as_tensor(array).double().cpu() for array in (got, want))
    return float((got - want).norm() / want.norm())


@pytest.fixture(scope="session")
def families():
    """The module that has a tiny configuration of each family."""
    sys.path.append(str(Path(__file__).parents[3] / "tests/checkpoints/fixtures"))
    return importlib.import_module("families")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    settings = dict(intermediate_size=96, num_local_experts=8, num_experts_per_tok=2)
    return save_model(tmp_path_factory.mktemp("tiny é"), "granitemoe", **settings)


@pytest.fixture(scope="session")
def batch(tiny):
    """x, ids, weights, and what transformers' own module of layer 1 makes of them in f64."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float64, experts_implementation="eager")
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(9, 128, generator=generator).bfloat16().float()
    weights, ids = torch.rand(9, 8, generator=generator).bfloat16().float().topk(2)
    with torch.no_grad():
        return x, ids, weights, model.model.layers[1].block_sparse_moe.experts(x.double(), ids, weights.double())
