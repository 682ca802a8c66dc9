"""A Granite model's experts as a GGUF file, quantized by ggml's own library."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import torch


def quantize(weights, kind):
    """[experts, rows, columns] floats to [experts, rows, bytes]."""
    library = ctypes.CDLL(os.path.join(os.environ["FTGEN_GGML"], "libggml-base.so"))
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, number, number, number, pointer]
    values = np.ascontiguousarray(weights.detach().float().numpy())
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)

    def one(expert):
        library.ggml_quantize_chunk(
            kind, values[expert].ctypes.data, blocks[expert].ctypes.data, 0, *values.shape[1:], None
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(one, range(len(values))))
    return blocks


def write_experts(model, path, kind):
    """Writes the file, and leaves in the model what the `gguf` package decodes from it."""
    config, writer = model.config, gguf.GGUFWriter(path, "granitemoe")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    for number, layer in enumerate(model.model.layers):
        experts = layer.block_sparse_moe.experts
        gate, up = experts.gate_up_proj.data.chunk(2, 1)
        for name, weights in (("gate", gate), ("up", up), ("down", experts.down_proj.data)):
            blocks = quantize(weights, kind)
            writer.add_tensor(f"blk.{number}.ffn_{name}_exps.weight", blocks, raw_dtype=kind)
            weights.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
