"""Describes an engine's weights to the native code."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftgen import _arrays, _native
from ftgen._errors import InputError

# The names of safetensors, by those of torch and numpy. The native code names any other type that it refuses.
KINDS = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "U8",
    "uint8": "U8",
    "int8": "I8",
    "int32": "I32",
    "uint32": "U32",
}


@dataclass(frozen=True)
class Blocks:
    """A tensor of a type that arrays lack, such as ggml's `q4_k`. `shape` counts weights, outermost dimension first."""

    kind: str
    shape: Sequence[int]
    data: Any


def push(handover: _native.Handover, name: str, tensor: Any) -> None:
    array = _on_host(name, tensor.data if isinstance(tensor, Blocks) else tensor)
    if isinstance(tensor, Blocks):
        kind, shape = tensor.kind, [operator.index(size) for size in tensor.shape]
    else:
        dtype = _arrays.dtype_name(array.dtype)
        kind, shape = KINDS.get(dtype, dtype), list(array.shape)
    handover.push(name, kind, shape, _arrays.pointer(array), array.nbytes)


def _on_host(name: str, array: Any) -> Any:
    """The array itself, or a contiguous copy in host memory."""
    if not _arrays.is_tensor(array):
        if isinstance(array, (bytes, bytearray, memoryview)):
            return np.frombuffer(array, np.uint8)
        return np.asarray(array, order="C")
    if array.is_meta:
        raise InputError(f"the tensor {name!r} is on the meta device, and has no values")
    return array.detach().cpu().contiguous()
