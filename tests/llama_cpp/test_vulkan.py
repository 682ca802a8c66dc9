"""The plug-in beside a GPU backend that is not CUDA: llama.cpp's Vulkan code, on Mesa's software device.

That device is slow, so the model is the least that will do. Even stock llama.cpp gets wrong logits from it for more
than eight tokens, though always the same ones.
"""

from dataclasses import replace

import numpy as np
import pytest
from conftest import SHAPES, assert_like_stock, assert_served, models, prefix_of

pytestmark = pytest.mark.slow
SHAPE = replace(SHAPES["biased"], layers=2, experts=4, top_k=2)


@pytest.fixture
def both(llama, tmp_path):
    (driver,) = prefix_of("lavapipe").glob("share/vulkan/icd.d/*.json")
    # ggml passes a software device over unless it is named.
    variables = {"VK_DRIVER_FILES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}
    model = models.write(tmp_path / "model.gguf", SHAPE)

    def run(commands, **settings):
        return [llama("9222", model, commands, own, variables=variables, cpu_moe=1, **settings) for own in ((), None)]

    return run


@pytest.mark.parametrize("mmap", [1, 0])
def test_logits_match_stock(both, mmap):
    ours, stock = both(["run 6 5", "run 1 5"], mmap=mmap)
    assert_like_stock(ours, stock)
    assert_served(ours, 10 * SHAPE.layers)


@pytest.mark.parametrize("mmap", [1, 0])
def test_declined_layers_run_where_stock_runs_them(both, llama, tmp_path, mmap):
    """ggml sends the GPU batches of 32 tokens and more. The bits tell who has computed them."""
    ours, stock = both(["run 1 1", "run 32 1", "run 1 2", "reload", "run 1 1"], callback=1, mmap=mmap)
    assert np.array_equal(ours.logits[1], stock.logits[1]) and np.array_equal(ours.logits[2], stock.logits[2])
    without_gpu = llama("9222", tmp_path / "model.gguf", ["run 32 1"], None, callback=1, mmap=mmap)
    assert not np.array_equal(without_gpu.logits[0], stock.logits[1])
