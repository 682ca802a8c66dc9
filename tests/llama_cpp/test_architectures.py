"""Every shape of graph that llama.cpp builds, on the tiny models that its own test program writes."""

import subprocess

import gguf
import numpy as np
import pytest
from conftest import FTGEN, error_of, prefix_of

# Those with a layer that ggml keeps.
DECLINED = {
    "muse-spark",  # each expert's output is normalized
    "inkling2",  # the tiny model's width is 48
    "k2-horizon",  # its attention has experts too
    "zaya1",  # its router lies among the products
}
SERVED = {
    *("qwen3moe", "gpt-oss", "deepseek4", "bailingmoe3", "grok", "smallthinker", "kimi-k3"),  # each activation
    "qwen35moe",  # gate and up are merged
    "llama4",  # the inputs are weighted
    *("laguna", "mistral4"),  # the down product's input is rescaled
}
REFUSED = {
    "muse-spark": "norm after each expert",
    "inkling2": "multiple of 32",
    # The test program gives these experts' tensors that their graphs never read.
    "metis16": "missing",
    "ernie4_5": "does not know",
    "paddleocr": "does not know",
}
COMMANDS = ["run 9 3", "run 1 5"]


def make_experts_matter(model, sign):
    """As written, they are too weak to change a logit. These gates also reach the clamps. False if it has none."""
    reader, rng = gguf.GGUFReader(model, "r+"), np.random.default_rng(0)
    for tensor in reader.tensors:
        if tensor.name.endswith("_exps.weight") and tensor.data.ndim == 3:
            gain = sign / 8 if "down" in tensor.name else 6
            tensor.data[:] = rng.standard_normal(tensor.data.shape) * gain / np.sqrt(tensor.data.shape[-1])
        elif tensor.name.endswith(("norm.weight", ".scale", "_exps.bias")):
            tensor.data[:] = 1 + rng.standard_normal(tensor.data.shape) / 4
    if field := reader.get_field("llama4.expert_used_count"):
        field.parts[-1][0] = 1  # as in every released model
    return any("_exps." in tensor.name for tensor in reader.tensors)


def distance(left, right):
    return max(error_of(*pair) for pair in zip(left.logits, right.logits, strict=True))


def assert_it_opens(model, name):
    """The table of families knows each architecture, with its keys and tensors."""
    # The test program writes Kimi's caps into every file.
    ignored = [] if name.startswith("kimi-k3") else ["--ignore", "activation.situ_beta,activation.situ_linear_beta"]
    inspected = subprocess.run([FTGEN, "inspect", "--json", model, *ignored], capture_output=True, text=True)
    if name in REFUSED:
        assert REFUSED[name] in inspected.stderr, name
    else:
        assert inspected.returncode == 0, inspected.stderr


@pytest.mark.slow
def test_every_architecture_matches_stock_or_says_why_not(llama, tmp_path):
    writer = prefix_of("programs") / "lib/test-llama-archs"
    subprocess.run([writer, "--seed", "1", "--out", tmp_path], check=True, capture_output=True)
    proven, declined = set(), set()
    for number, model in enumerate(sorted(tmp_path.glob("*-moe.gguf"))):
        name = model.name.removesuffix("-moe.gguf")
        if not make_experts_matter(model, -1):
            continue
        negated = llama("source", model, COMMANDS, None)
        make_experts_matter(model, 1)
        arms = None, (), ["--precision", "precise"]
        stock, ours, precise = (llama("source", model, COMMANDS, ftgen, mmap=number % 2) for ftgen in arms)
        print(name, distance(ours, stock), distance(precise, stock), distance(negated, stock), ours.report["steps"])
        # The weights are floats, so `precise` differs only by ggml's tables and the order of the sums.
        assert distance(precise, stock) <= distance(negated, stock) / 200, name
        # By default, a processor with bf16 products rounds a prompt to that type. Negating moves the output by 2.
        assert distance(ours, stock) <= 2.5e-2 * distance(negated, stock) / 2, name
        assert_it_opens(model, name)
        if ours.report["declined"]:
            declined.add(name)
        elif ours.report["steps"] and distance(negated, stock) > 0.01:
            proven.add(name)
    assert declined == DECLINED
    assert proven >= SERVED and len(proven) >= 45
