"""Describes numpy arrays and torch tensors to the native code. torch is touched only through its tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ftgen._errors import InputError

Address = tuple[int, int]  # (pointer, dtype number)
Step = tuple[int, int, Address, Address, Address, Address, int, int]  # tokens, top_k, x, ids, weights, y, two strides

FLOATS = {"float32": 0, "float16": 1, "bfloat16": 2}
INTEGERS = {"int32": 3, "int64": 4}
GPU_ALIGNMENT = 16


def is_tensor(array: Any) -> bool:
    return hasattr(array, "data_ptr")


def on_gpu(array: Any) -> bool:
    return bool(getattr(array, "is_cuda", False))


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def usable(name: str, array: Any, dtypes: dict[str, int]) -> Any:
    """The array itself if kernels can read it in place, else a copy that they can."""
    floats = dtypes is FLOATS
    if is_tensor(array):
        if not (array.is_cpu or array.is_cuda):
            raise InputError(f"{name} is on the device {array.device}; use the CPU or a CUDA or ROCm device")
        if dtype_name(array.dtype) not in dtypes:
            if array.is_floating_point() != floats or dtype_name(array.dtype).startswith(("bool", "complex")):
                raise InputError(f"{name} cannot be of type {array.dtype}")
            array = array.float() if floats else array.long()
        if name != "x" and _has_rows(array):
            return array
        array = array.contiguous()
        return array.clone() if name == "x" and array.is_cuda and array.data_ptr() % GPU_ALIGNMENT else array
    array = np.asarray(array)
    if dtype_name(array.dtype) not in dtypes:
        if array.dtype.kind not in ("f" if floats else "iu"):
            raise InputError(f"{name} cannot be of type {array.dtype}")
        if array.dtype.kind == "u":
            array = np.minimum(array.astype(np.uint64), np.uint64(2**62))  # 2^64 - 1 must not wrap to -1, which skips
        array = array.astype(np.float32 if floats else np.int64)
    return np.require(array, requirements=["C", "A"])


def _has_rows(tensor: Any) -> bool:
    """Whether it is a matrix whose rows lie apart, as the first columns of a router's ranking do."""
    return bool(tensor.ndim == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1])


def empty_like(array: Any) -> Any:
    return array.new_empty(array.shape) if is_tensor(array) else np.empty_like(array)


def check_output(out: Any, x: Any) -> None:
    """Kernels write it in place, so it is never converted."""
    if is_tensor(out):
        writable = out.is_contiguous() and (out.is_cpu or out.is_cuda)
    else:
        writable = isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable and out.flags.aligned
    if not writable or dtype_name(out.dtype) not in FLOATS:
        raise InputError("out must be a contiguous, writable array of float32, float16 or bfloat16")
    if tuple(out.shape) != tuple(x.shape):
        raise InputError(f"out has the shape {tuple(out.shape)}, and x has {tuple(x.shape)}")


def pointer(array: Any) -> int:
    return int(array.data_ptr() if is_tensor(array) else array.__array_interface__["data"][0])


def address(array: Any) -> Address:
    name = dtype_name(array.dtype)
    return pointer(array), FLOATS[name] if name in FLOATS else INTEGERS[name]


def _stride(routes: Any) -> int:
    return int(routes.stride(0) if is_tensor(routes) and _has_rows(routes) else routes.shape[-1])


def describe(hidden: int, x: Any, ids: Any, weights: Any, y: Any) -> Step:
    """Checks the shapes, on which the native code's memory safety rests."""
    if x.ndim == 0 or x.shape[-1] != hidden:
        raise InputError(f"x has the shape {tuple(x.shape)}; it must be (tokens, {hidden}) or (..., {hidden})")
    leading = tuple(x.shape[:-1])
    tokens = math.prod(leading)
    if ids.ndim == 0 or tuple(ids.shape[:-1]) not in (leading, (tokens,)) or tuple(weights.shape) != tuple(ids.shape):
        shapes = f"{tuple(ids.shape)} and {tuple(weights.shape)}"
        raise InputError(f"ids and weights have the shapes {shapes}; both must be ({tokens}, top_k), or lead like x")
    arrays = address(x), address(ids), address(weights), address(y)
    return (tokens, ids.shape[-1], *arrays, _stride(ids), _stride(weights))
