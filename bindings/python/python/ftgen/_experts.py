"""A model's expert layers."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar, cast

from ftgen import _arrays, _native
from ftgen._errors import InputError

Array = TypeVar("Array")


@dataclass(frozen=True)
class Layer:
    """A layer that has experts. `number` is the model's own, counting dense layers."""

    number: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str
    format: str
    bytes_per_expert: int


class Pending(Generic[Array]):
    """A submitted step."""

    def __init__(self, y: Array, finish: Callable[[], None] | None = None, inputs: object = None) -> None:
        self._y, self._finish, self._inputs = y, finish, inputs

    def wait(self) -> Array:
        """Completes the step on its stream, without blocking the host, and returns its output."""
        finish, self._finish = self._finish, None
        if finish:
            finish()
        self._inputs = None
        return self._y


class Experts:
    """Loads a model's routed experts.

    `model` is a Hugging Face folder or hub id, a GGUF or packed file, a config.json or a preset. The keywords are
    those of docs/embedding.md, among them `threads`, `isa`, `slots`, `precision`, `reproducible`, `format`, `layers`,
    `experts` (a range) and `bundle`. Without a bundle the kernels are generated, which needs LLVM.
    """

    def __init__(self, model: str | os.PathLike[str], backend: str = "auto", **options: Any) -> None:
        given = {name: value for name, value in {"backend": backend, **options}.items() if value is not None}
        if isinstance(owned := given.get("experts"), range):
            if owned.step != 1:
                raise InputError(f"experts is {owned}; its step must be 1")
            given["experts"] = [owned.start, owned.stop]
        self._native = _native.Experts(os.fspath(model), json.dumps(given, default=_plain))
        names = [field.name for field in fields(Layer)]
        rows = json.loads(self._native.layers())
        self.layers: dict[int, Layer] = {row["number"]: Layer(*(row[name] for name in names)) for row in rows}
        self.backend: str = self.report()["backend"]
        self._device: int = given.get("device", 0)

    def forward(self, layer: int, x: Array, ids: Any, weights: Any) -> Array:
        """The weighted sum of each token's experts, with the kind, type and device of `x`.

        `x` is [tokens, hidden]; `ids` and `weights` are [tokens, top_k], and an id of -1 skips a route. Contiguous
        arrays of f32, f16, bf16, i32 and i64 are read in place. GPU tensors run on torch's current stream, also while
        it is captured; there a bad id is reported by `check` or by a later step.
        """
        return self._start(layer, x, ids, weights, wait=True).wait()

    def submit(self, layer: int, x: Array, ids: Any, weights: Any) -> Pending[Array]:
        """Like `forward`, but GPU work queued before the result's `wait` overlaps the CPU's share of the step."""
        return self._start(layer, x, ids, weights, wait=False)

    def check(self) -> None:
        """Raises if a GPU step that has finished met a bad id or a stalled worker."""
        self._native.check()

    def resize_cache(self, slots: int) -> None:
        """Changes how many experts the GPU cache holds. Capture graphs again afterwards."""
        self._native.resize_cache(slots)

    def save_usage(self, path: str | os.PathLike[str]) -> None:
        """Writes how often the GPU cache has seen each expert routed to, as a file for the option `usage`."""
        self._native.save_usage(os.fspath(path))

    def report(self) -> dict[str, Any]:
        """The backend, tier, threads, pinned bytes, hit rate, split, and every fallback with its reason."""
        return dict(json.loads(self._native.report()))

    def _start(self, layer: int, given: Array, ids: Any, weights: Any, wait: bool) -> Pending[Array]:
        if layer not in self.layers:
            raise InputError(f"layer {layer} is not among the loaded expert layers {list(self.layers)}")
        x = _arrays.usable("x", given, _arrays.FLOATS)
        ids, weights = _arrays.usable("ids", ids, _arrays.INTEGERS), _arrays.usable("weights", weights, _arrays.FLOATS)
        gpu = _arrays.on_gpu(x)
        if any(_arrays.on_gpu(other) != gpu or (gpu and other.device != x.device) for other in (ids, weights)):
            raise InputError("x, ids and weights must be on one device")
        if gpu and self.backend == "cpu":
            return Pending(self.forward(layer, x.cpu(), ids.cpu(), weights.cpu()).to(x.device))

        y = _arrays.empty_like(x)
        step = _arrays.describe(self.layers[layer].hidden, x, ids, weights, y)
        if not gpu:
            self._native.forward(layer, step)
            return Pending(cast(Array, y))
        if x.device.index != self._device:
            raise InputError(f"x is on {x.device}, but the experts were loaded with device={self._device}")
        import torch

        stream = torch.cuda.current_stream(x.device).cuda_stream
        self._native.submit(layer, step, stream, wait)
        return Pending(cast(Array, y), None if wait else lambda: self._native.wait(stream), (x, ids, weights))


def _plain(value: Any) -> Any:
    """An option that JSON lacks: a path, a collection, or numpy's integer."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if hasattr(value, "__iter__") else operator.index(value)
