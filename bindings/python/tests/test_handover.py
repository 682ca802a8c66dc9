"""Weights that an engine hands over, and steps as engines have them."""

import json
import random
import subprocess
import sys

import ftgen
import gguf
import numpy as np
import pytest
import torch
from conftest import relative_error
from safetensors.torch import load_file


@pytest.fixture(scope="module")
def parts(tiny):
    return json.loads((tiny / "config.json").read_text()), load_file(tiny / "model.safetensors")


@pytest.fixture(scope="module")
def experts(parts):
    return ftgen.Experts.from_tensors(*parts, backend="cpu")


def test_tensors_in_any_order_give_the_bits_of_their_file(tiny, parts, batch):
    config, pairs = parts[0], list(parts[1].items())
    random.Random(0).shuffle(pairs)
    handed = ftgen.Experts.from_tensors(config, iter(pairs), backend="cpu")
    y = handed.forward(1, *batch[:3])
    assert relative_error(y, batch[3]) < 2.5e-2
    assert torch.equal(y, ftgen.Experts(tiny, "cpu").forward(1, *batch[:3]))
    assert handed.report()["steps"] == 1


def test_a_missing_or_repeated_tensor_is_named(parts):
    config, tensors = parts
    name = next(name for name in tensors if "layers.1" in name and ("down_proj" in name or "output_linear" in name))
    with pytest.raises(ftgen.Error, match=name):
        ftgen.Experts.from_tensors(config, {other: tensors[other] for other in tensors if other != name})
    with pytest.raises(ftgen.Error, match=f'{name}" is repeated'):
        ftgen.Experts.from_tensors(config, [*tensors.items(), (name, tensors[name])])


def test_declared_layers_differ_and_take_ggml_blocks():
    rng, handover, matrices = np.random.default_rng(0), ftgen.Handover(backend="cpu", precision="precise"), {}
    layers = {2: (64, "relu", lambda gate: np.maximum(gate, 0)), 5: (96, "silu", lambda g: g / (1 + np.exp(-g)))}
    for number, (width, activation, _) in layers.items():
        handover.declare(number, hidden=128, intermediate=width, experts=3, top_k=1, activation=activation)
        for name, shape in ("gate", (3, width, 128)), ("up", (3, width, 128)), ("down", (3, 128, width)):
            blocks = gguf.quantize(rng.standard_normal(shape, np.float32) / 10, gguf.GGMLQuantizationType.Q8_0)
            handover.push(f"blk.{number}.ffn_{name}_exps.weight", ftgen.Blocks("q8_0", shape, blocks))
            matrices[number, name] = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)[2].astype(float)
    with pytest.raises(ftgen.Error, match="layer 3, which is not declared"):
        handover.push("blk.3.ffn_up_exps.weight", np.zeros((3, 64, 128), np.float32))
    experts, x = handover.finish(), rng.standard_normal(128, np.float32)
    for number, (_, _, function) in layers.items():
        want = matrices[number, "down"] @ (function(matrices[number, "gate"] @ x) * (matrices[number, "up"] @ x))
        assert relative_error(experts.forward(number, x, [2], [1.0]), want) < 6e-3


def test_the_query_knows_formats_and_shapes():
    assert ftgen.supports("q4_k+q4_k+q6_k", 2048, 768, 128, 8)
    assert not ftgen.supports("q4_k", 2048, 770, 128, 8)
    assert not ftgen.supports("q9_z", 2048, 768, 128, 8)


PEAK = """
import sys, ftgen, numpy
def resident(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
config = dict(model_type="qwen3_moe", num_hidden_layers=1, num_experts_per_tok=1, num_experts=512)
config |= dict(hidden_size=1024, moe_intermediate_size=256)
shapes = dict(gate=(256, 1024), up=(256, 1024), down=(1024, 256))
def tensors():
    for name, shape in shapes.items():
        for expert in range(512):
            yield f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight", numpy.ones(shape, "f2")
before = resident("VmRSS")
experts = ftgen.Experts.from_tensors(config, tensors(), backend="cpu")
print((resident("VmHWM") - before) / experts.report()["host_bytes"])
"""


def test_the_peak_stays_within_a_tenth_of_the_experts_bytes():
    # The first run may also hold LLVM.
    ratios = [float(subprocess.check_output([sys.executable, "-c", PEAK])) for _ in range(2)]
    assert 1 <= min(ratios) <= 1.1


def assert_takes_any_layout(experts, x, ids, weights):
    want = experts.forward(1, x, ids, weights)
    ranked, scores = torch.cat([ids, ids + 100], 1), torch.cat([weights + 5, weights, weights], 1)
    assert torch.equal(experts.forward(1, x, ranked[:, :2], scores[:, 2:4]), want)
    folded = experts.forward(1, x.view(3, 3, -1), ids.view(3, 3, -1), weights.view(3, 3, -1))
    assert torch.equal(folded, want.view(3, 3, -1))
    own = x.clone()
    assert experts.forward(1, own, ids, weights, out=own) is own
    assert torch.equal(own, want)
    assert torch.equal(experts.forward(1, x, ids, weights, out=torch.empty_like(x).half(), threads=1), want.half())
    for out in own[:8], own.long(), own.t().contiguous().t():
        with pytest.raises(ftgen.InputError, match="out "):
            experts.forward(1, x, ids, weights, out=out)


def test_strides_leading_dimensions_and_out(experts, batch):
    assert_takes_any_layout(experts, *batch[:3])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu", "offload"])
def test_strides_leading_dimensions_and_out_on_a_gpu(parts, batch, backend):
    on_gpu = ftgen.Experts.from_tensors(
        parts[0], {name: part.cuda() for name, part in parts[1].items()}, backend=backend, slots=4
    )
    assert_takes_any_layout(on_gpu, *(tensor.cuda() for tensor in batch[:3]))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu", "offload", "hybrid"])
def test_an_instance_goes_on_after_a_dropped_step_and_on_any_stream(tiny, batch, backend):
    experts, inputs = ftgen.Experts(tiny, backend, slots=4), [tensor.cuda() for tensor in batch[:3]]
    with pytest.raises(ZeroDivisionError):
        [experts.submit(1, *inputs), 1 / 0]
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for step in range(200):
        with torch.cuda.stream(streams[step % 2]):
            outputs.append(experts.forward(1, *inputs))
    outputs.append(experts.forward(1, *batch[:3]))
    torch.cuda.synchronize()
    assert max(relative_error(y, batch[3]) for y in outputs) < 2.5e-2
    assert experts.report()["steps"] == 202


# On `hybrid`, the bits of these bf16 experts depend on which side computes them.
@pytest.mark.parametrize("backend", ["cpu", pytest.param("offload", marks=pytest.mark.gpu)])
def test_routers_are_taken_too_and_guesses_change_nothing(parts, batch, backend, tmp_path):
    (config, tensors), trace = parts, tmp_path / "trace"
    experts = ftgen.Experts.from_tensors(config, tensors, backend=backend, slots=4, trace=trace)
    x, ids, weights = (array.to("cpu" if backend == "cpu" else "cuda") for array in batch[:3])
    experts.forward(0, x, ids, weights)
    y = experts.forward(1, x, ids, weights)
    (router,) = (tensor for name, tensor in tensors.items() if "layers.1" in name and "router" in name)
    assert torch.equal(load_file(trace)["guess"][:, 1].long(), (batch[0] @ router.float().T).topk(2).indices)
    for guesses in (ids, [2**40, -3, 1], np.arange(100), ids[:0]):
        experts.prefetch(1, guesses)
        assert torch.equal(experts.forward(1, x, ids, weights), y)
    with pytest.raises(ftgen.InputError, match="layer 5"):
        experts.prefetch(5, ids)
