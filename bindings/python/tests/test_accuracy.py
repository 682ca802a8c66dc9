"""Inputs as training leaves them: a few channels far larger than the rest, with weights as much smaller."""

import ftgen
import gguf
import pytest
import torch

HIDDEN, WIDTH, EXPERTS, TOKENS = 1024, 512, 4, 500
Q8_0 = gguf.GGMLQuantizationType.Q8_0
ACTIVATIONS = {
    "silu": lambda gate, up: torch.nn.functional.silu(gate) * up,
    "gpt_oss": lambda gate, up: (g := gate.clamp(max=7)) * torch.sigmoid(1.702 * g) * (up.clamp(-7, 7) + 1),
}


def write_layer(path, matrices):
    """Returns what the `gguf` package decodes from the file."""
    writer, decoded = gguf.GGUFWriter(path, "qwen3moe"), []
    writer.add_block_count(1)
    writer.add_embedding_length(HIDDEN)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(2)
    for name, weights in matrices.items():
        blocks = gguf.quantize(weights.numpy(), Q8_0)
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", blocks, raw_dtype=Q8_0)
        decoded.append(torch.from_numpy(gguf.dequantize(blocks, Q8_0)).double())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_channels_leave_each_token_within_the_bound(backend, activation, tmp_path):
    torch.manual_seed(0)
    gain = torch.ones(HIDDEN)
    gain[[5, 200, 529, 941]] = 100
    inner = {name: torch.randn(EXPERTS, WIDTH, HIDDEN) * 0.05 / gain for name in ("gate", "up")}
    gate, up, down = write_layer(tmp_path / "layer.gguf", inner | {"down": torch.randn(EXPERTS, HIDDEN, WIDTH) * 0.05})
    x, (weights, ids) = torch.randn(TOKENS, HIDDEN) * gain, torch.rand(TOKENS, EXPERTS).topk(2)
    rows = ACTIVATIONS[activation](x.double() @ gate.mT, x.double() @ up.mT) @ down.mT
    want = (rows[ids, torch.arange(TOKENS)[:, None]] * weights[..., None]).sum(1)

    inputs = [array.to("cpu" if backend == "cpu" else "cuda") for array in (x, ids, weights)]
    experts = ftgen.Experts(tmp_path / "layer.gguf", backend=backend, activation=activation)
    for batch in (1, 20, TOKENS):
        steps = zip(*(array.split(batch) for array in inputs), strict=True)
        got = torch.cat([experts.forward(0, *step) for step in steps]).cpu()
        assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 2.5e-2
