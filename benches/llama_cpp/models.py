"""GGUF models with random weights, whose values have the sizes that keep a network's activations steady."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray


@dataclass(frozen=True)
class Geometry:
    architecture: str
    layers: int
    hidden: int
    width: int
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    dense: Kind
    # Gate and up, then the down matrix of even and of odd layers.
    expert_kinds: tuple[Kind, Kind, Kind]
    scaled: bool = False


# Each of its layers has experts, attention or a state space.
UNGATED = "nemotron_h_moe"
Q4_K_M = Kind.Q4_K, Kind.Q4_K, Kind.Q6_K
# A quarter and a half of the layers, with that share of the vocabulary, so that a token keeps its proportions.
QWEN3_30B = Geometry("qwen3moe", 12, 2048, 768, 128, 8, 32, 4, 128, 37984, Kind.Q4_K, Q4_K_M)
GPT_OSS_20B = Geometry("gpt-oss", 12, 2880, 2880, 32, 4, 64, 8, 64, 100544, Kind.Q8_0, (Kind.MXFP4,) * 3)

# Quantizing gigabytes would take minutes, so blocks are random bytes under one scale: where it lies in a block.
SCALE_OFFSETS = {Kind.Q4_K: 0, Kind.Q6_K: 208, Kind.Q8_0: 0, Kind.TQ1_0: 52, Kind.TQ2_0: 64}


def _random_blocks(rng: np.random.Generator, kind: Kind, count: int, deviation: float) -> NDArray[np.uint8]:
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.bit_generator.random_raw(count * size // 8 + 1).view(np.uint8)[: count * size].reshape(count, size)

    def set_scale(scale: float) -> None:
        if kind == Kind.MXFP4:
            blocks[:, 0] = 127 + round(math.log2(scale))
            return
        # Q4_K's second number multiplies the minimums. With those and the scales all 32, it centres the codes.
        halves = np.array([scale, 7.5 * scale] if kind == Kind.Q4_K else [scale], np.float16).view(np.uint8)
        blocks[:, SCALE_OFFSETS[kind] : SCALE_OFFSETS[kind] + len(halves)] = halves

    if kind == Kind.Q4_K:
        blocks[:, 4:12], blocks[:, 12:16] = 0b10_100000, 0
    set_scale(1)
    set_scale(deviation / float(gguf.dequantize(blocks[:256], kind).std()))
    return blocks


class _Writer:
    def __init__(self, path: Path, architecture: str, seed: int) -> None:
        self.file, self.rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)

    def floats(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> None:
        self.file.add_tensor(name, self.rng.standard_normal(shape, np.float32) * deviation + mean)

    def matrix(self, name: str, shape: tuple[int, ...], kind: Kind, gain: float = 1) -> None:
        deviation, columns = gain / math.sqrt(shape[-1]), gguf.GGML_QUANT_SIZES[kind][0]
        if kind == Kind.F32:
            return self.floats(name, shape, deviation)
        blocks = _random_blocks(self.rng, kind, math.prod(shape) // columns, deviation)
        self.file.add_tensor(name, blocks.reshape(*shape[:-1], -1), raw_dtype=kind)

    def close(self) -> None:
        self.file.write_header_to_file()
        self.file.write_kv_data_to_file()
        self.file.write_tensors_to_file()
        self.file.close()


def _add_attention(writer: _Writer, layer: str, model: Geometry) -> None:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    shapes = {"q": (queries, model.hidden), "k": (keys, model.hidden), "v": (keys, model.hidden)}
    shapes["output"] = model.hidden, queries
    writer.floats(f"{layer}.attn_norm.weight", (model.hidden,), 0, 1)
    for name, shape in shapes.items():
        # A weak attention leaves each token its own routes, rather than those of the context's mean.
        writer.matrix(f"{layer}.attn_{name}.weight", shape, model.dense, 0.1 if name == "output" else 1)
        if model.architecture == "gpt-oss":
            writer.floats(f"{layer}.attn_{name}.bias", shape[:1], 0.01)
    if model.architecture == "gpt-oss":
        writer.floats(f"{layer}.attn_sinks.weight", (model.heads,), 0.1)
    elif model.architecture != UNGATED:
        for name in "q", "k":
            writer.floats(f"{layer}.attn_{name}_norm.weight", (model.head_size,), 0, 1)


def _add_experts(writer: _Writer, layer: str, model: Geometry, down: Kind) -> None:
    biased = model.architecture == "gpt-oss"
    norm = {"gpt-oss": "post_attention_norm", UNGATED: "attn_norm"}.get(model.architecture, "ffn_norm")
    writer.floats(f"{layer}.{norm}.weight", (model.hidden,), 0, 1)
    writer.matrix(f"{layer}.ffn_gate_inp.weight", (model.experts, model.hidden), Kind.F32)
    if biased:
        writer.floats(f"{layer}.ffn_gate_inp.bias", (model.experts,), 0.01)
    if model.architecture == UNGATED:
        writer.floats(f"{layer}.exp_probs_b.bias", (model.experts,), 0.01)
        writer.matrix(f"{layer}.ffn_up_shexp.weight", (model.width, model.hidden), model.dense)
        writer.matrix(f"{layer}.ffn_down_shexp.weight", (model.hidden, model.width), model.dense, 0.1)
    first = ["up"] if model.architecture == UNGATED else ["gate", "up"]
    matrices = [(name, model.width, model.hidden, model.expert_kinds[0]) for name in first]
    for name, rows, columns, kind in [*matrices, ("down", model.hidden, model.width, down)]:
        writer.matrix(f"{layer}.ffn_{name}_exps.weight", (model.experts, rows, columns), kind)
        if biased:
            writer.floats(f"{layer}.ffn_{name}_exps.bias", (model.experts, rows), 0.3)
        if model.scaled:
            writer.floats(f"{layer}.ffn_{name}_exps.scale", (model.experts,), 0.3, 1)


def _add_layers_without_experts(writer: _Writer, model: Geometry) -> int:
    """llama.cpp needs a state space and an attention in a hybrid model. Returns how many layers they take."""
    # ggml-cuda would leave a smaller state than released models' to the CPU.
    taps, inner, state, heads = 4, 2 * model.hidden, 128, 8
    sizes = dict(conv_kernel=taps, inner_size=inner, state_size=state, time_step_rank=heads, group_count=1)
    for key, size in sizes.items():
        writer.file.add_uint32(f"{UNGATED}.ssm.{key}", size)
    writer.file.add_feed_forward_length([0, 0] + [model.width] * model.layers)
    writer.file.add_head_count_kv([0, model.kv_heads] + [0] * model.layers)
    writer.file.add_expert_shared_feed_forward_length(model.width)
    writer.file.add_expert_weights_norm(True)
    writer.file.add_layer_norm_eps(1e-6)
    shapes: dict[str, tuple[int, ...]] = {
        "in.weight": (2 * inner + 2 * state + heads, model.hidden),
        "dt.bias": (heads,),
    }
    shapes |= {"conv1d.weight": (inner + 2 * state, taps), "conv1d.bias": (inner + 2 * state,), "d": (heads, 1)}
    shapes |= {"a": (heads, 1), "norm.weight": (1, inner), "out.weight": (model.hidden, inner)}
    for name, shape in shapes.items():
        writer.floats(f"blk.0.ssm_{name}", shape, 0.05, -1 if name == "a" else 0)
    writer.floats("blk.0.attn_norm.weight", (model.hidden,), 0, 1)
    _add_attention(writer, "blk.1", model)
    return 2


def write(path: Path, model: Geometry, seed: int = 0, with_words: bool = False) -> Path:
    """A server needs `with_words`, which gives each token a text."""
    writer = _Writer(path, model.architecture, seed)
    file = writer.file
    file.add_tokenizer_model("llama" if with_words else "none")
    if with_words:
        file.add_token_list([f"\u2581w{token}" for token in range(model.vocabulary)])
    file.add_vocab_size(model.vocabulary)
    file.add_context_length(8192)
    file.add_embedding_length(model.hidden)
    file.add_expert_feed_forward_length(model.width)
    file.add_expert_count(model.experts)
    file.add_expert_used_count(model.top_k)
    file.add_head_count(model.heads)
    file.add_key_length(model.head_size)
    file.add_value_length(model.head_size)
    file.add_layer_norm_rms_eps(1e-6)
    if model.architecture == "gpt-oss":
        file.add_sliding_window(128)

    finer = Kind.Q6_K if model.dense == Kind.Q4_K else model.dense
    writer.matrix("token_embd.weight", (model.vocabulary, model.hidden), model.dense, math.sqrt(model.hidden))
    writer.floats("output_norm.weight", (model.hidden,), 0, 1)
    writer.matrix("output.weight", (model.vocabulary, model.hidden), finer)
    first = 0
    if model.architecture == UNGATED:
        first = _add_layers_without_experts(writer, model)
    else:
        file.add_feed_forward_length(model.width)
        file.add_head_count_kv(model.kv_heads)
    file.add_block_count(first + model.layers)
    for number in range(first, first + model.layers):
        if model.architecture != UNGATED:
            _add_attention(writer, f"blk.{number}", model)
        _add_experts(writer, f"blk.{number}", model, model.expert_kinds[1 + number % 2])
    writer.close()
    return path


def write_lora(path: Path, model: Geometry, rank: int = 8) -> Path:
    """An adapter of layer 0's up matrices."""
    writer = _Writer(path, model.architecture, 1)
    writer.file.add_type("adapter")
    writer.file.add_string("adapter.type", "lora")
    writer.file.add_float32("adapter.lora.alpha", rank)
    writer.matrix("blk.0.ffn_up_exps.weight.lora_a", (model.experts, rank, model.hidden), Kind.F32)
    writer.matrix("blk.0.ffn_up_exps.weight.lora_b", (model.experts, model.width, rank), Kind.F32)
    writer.close()
    return path
