"""A model's expert layers."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar, cast

from ftgen import _arrays, _feedback, _native, _tensors
from ftgen._errors import InputError

Array = TypeVar("Array")

# By their handles, which are how a compiled graph names them.
INSTANCES: weakref.WeakValueDictionary[int, Experts] = weakref.WeakValueDictionary()
_HANDLES = itertools.count()


def _after_fork() -> None:
    """A thread that held a lock is gone."""
    for experts in INSTANCES.values():
        experts._lock = threading.RLock()
        experts._native.after_fork()


os.register_at_fork(after_in_child=_after_fork)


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
    """A submitted step. If nobody waits for it, the instance's next step does."""

    def __init__(
        self, y: Array, finish: Callable[[], None] | None = None, inputs: object = None, lock: Any = None
    ) -> None:
        self._y, self._finish, self._inputs, self._lock = y, finish, inputs, lock or contextlib.nullcontext()

    def wait(self) -> Array:
        """Completes the step on its stream, without blocking the host, and returns its output."""
        with self._lock:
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

    A long load shows its progress on standard error. `progress` may be False, or a function of (stage, done, total).
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        *,
        progress: _feedback.Progress | bool = True,
        **options: Any,
    ) -> None:
        with _feedback.loading(progress) as show:
            self._adopt(_native.Experts(os.fspath(model), _options_text(backend, options), show), options)

    def _adopt(self, native: _native.Experts, options: Mapping[str, Any]) -> None:
        self._native = native
        names = [field.name for field in fields(Layer)]
        rows = json.loads(self._native.layers())
        self.layers: dict[int, Layer] = {row["number"]: Layer(*(row[name] for name in names)) for row in rows}
        report = self.report()
        self.backend: str = report["backend"]
        self._is_capturable = all(gpu and gpu["capturable"] for gpu in [report["gpu"], *report["other_gpus"]])
        devices = options.get("devices")
        ordinals = [options.get("device") or 0] * len(self.layers) if devices is None else devices
        self._devices: dict[int, int] = dict(zip(self.layers, ordinals, strict=True))
        # The step that was submitted last. The lock keeps it and the native state in step among threads.
        self._pending: Pending[Any] | None = None
        self._lock = threading.RLock()
        self._handle, self._steps = next(_HANDLES), 0
        INSTANCES[self._handle] = self
        if "torch" in sys.modules:
            from ftgen import _operator  # noqa: F401  It registers torch.ops.ftgen.

    @staticmethod
    def from_tensors(
        config: Mapping[str, Any], tensors: Iterable[tuple[str, Any]] | Mapping[str, Any], **options: Any
    ) -> Experts:
        """Loads the weights that an engine has read: a dict like config.json, and (name, tensor) pairs in any order.

        Each tensor is copied, so a generator may free it. Those that are not of the routed experts are passed over.
        """
        handover = Handover(config, **options)
        for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
            handover.push(name, tensor)
        return handover.finish()

    def forward(
        self, layer: int, x: Array, ids: Any, weights: Any, *, out: Array | None = None, threads: int | None = None
    ) -> Array:
        """The weighted sum of each token's experts, in `out` or else with the kind, type and device of `x`.

        `x` is [..., hidden]; `ids` and `weights` are [..., top_k], and an id of -1 skips a route. `out` may be `x`.
        Contiguous arrays of f32, f16, bf16, i32 and i64 are read in place. GPU tensors run on torch's current stream,
        also while it is captured; there a bad id is reported by `check` or by a later step. `threads` is how many
        threads the cpu backend uses for this call.

        To `torch.compile` and autograd this is the operator `torch.ops.ftgen.experts`, whose backward pass raises.
        """
        if _arrays.is_tensor(x):
            from ftgen import _operator

            # Elsewhere the dispatcher would only add to a step of some microseconds.
            if _operator.is_needed(x, weights):
                y = _operator.call(self, layer, x, ids, weights, threads)
                return cast(Array, y if out is None else cast(Any, out).copy_(y))
        return self._run(layer, x, ids, weights, out, threads)

    def submit(self, layer: int, x: Array, ids: Any, weights: Any, *, out: Array | None = None) -> Pending[Array]:
        """Like `forward`, but GPU work queued before the result's `wait` overlaps the CPU's share of the step."""
        if _arrays.is_tensor(x):
            from ftgen import _operator

            if _operator.is_needed(x, weights):
                return Pending(self.forward(layer, x, ids, weights, out=out))
        with self._lock:
            pending = self._start(layer, x, ids, weights, out, None, wait=False)
            self._pending = pending
            return pending

    def prefetch(self, layer: int, ids: Any) -> None:
        """Says which experts the next step, which is of this layer, is likely to route to, the likeliest first.

        The first 32 count, and any id is harmless. A GPU tensor is read on torch's current stream, also while it is
        captured. From then on the layer's router makes no guesses of its own.
        """
        self._check_layer(layer)
        ids = _arrays.usable("ids", ids, _arrays.INTEGERS).reshape(-1)
        with self._lock:
            if _arrays.on_gpu(ids) and self.backend != "cpu":
                self._native.start_prefetch(layer, _arrays.address(ids), len(ids), self._stream_of(layer, "ids", ids))
            else:
                self._settle()
                self._native.prefetch(layer, [expert if 0 <= expert < 2**31 else -1 for expert in ids.tolist()])

    def check(self) -> None:
        """Raises if a GPU step that has finished met a bad id or a stalled worker."""
        self._native.check()
        _feedback.pass_warnings_on()

    def resize_cache(self, slots: int) -> None:
        """Changes how many experts the GPU cache holds. Capture graphs again afterwards."""
        with self._lock:
            self._settle()
            self._native.resize_cache(slots)

    def save_usage(self, path: str | os.PathLike[str]) -> None:
        """Writes how often the GPU cache has seen each expert routed to, as a file for the option `usage`."""
        self._native.save_usage(os.fspath(path))

    def report(self) -> dict[str, Any]:
        """The backend, tier, threads, steps, pinned bytes, hit rate, split, and every fallback with its reason."""
        return dict(json.loads(self._native.report()))

    def _run(self, layer: int, x: Array, ids: Any, weights: Any, out: Any, threads: int | None) -> Array:
        with self._lock:
            return self._start(layer, x, ids, weights, out, threads, wait=True).wait()

    def _check_layer(self, layer: int) -> None:
        if layer not in self.layers:
            raise InputError(f"layer {layer} is not among the loaded expert layers {list(self.layers)}")

    def _stream_of(self, layer: int, name: str, tensor: Any) -> int:
        if tensor.device.index != (device := self._devices[layer]):
            raise InputError(f"{name} is on {tensor.device}, but the layer's experts were loaded with device={device}")
        import torch

        return int(torch.cuda.current_stream(tensor.device).cuda_stream)

    def _settle(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.wait()

    def _start(
        self, layer: int, given: Array, ids: Any, weights: Any, out: Any, threads: int | None, wait: bool
    ) -> Pending[Array]:
        self._settle()
        self._check_layer(layer)
        if threads is not None and threads < 1:
            raise InputError(f"threads is {threads}; it must be at least 1")
        x = _arrays.usable("x", given, _arrays.FLOATS)
        ids, weights = _arrays.usable("ids", ids, _arrays.INTEGERS), _arrays.usable("weights", weights, _arrays.FLOATS)
        if out is not None:
            _arrays.check_output(out, x)
        gpu, others = _arrays.on_gpu(x), (ids, weights, x if out is None else out)
        if any(_arrays.on_gpu(other) != gpu or (gpu and other.device != x.device) for other in others):
            raise InputError("x, ids, weights and out must be on one device")
        if gpu and self.backend == "cpu":
            y = self._run(layer, x.cpu(), ids.cpu(), weights.cpu(), None, threads)
            return Pending(y.to(x.device) if out is None else out.copy_(y))

        self._steps += 1
        y = _arrays.empty_like(x) if out is None else out
        step = _arrays.describe(self.layers[layer].hidden, x, ids, weights, y)
        if not gpu:
            self._native.forward(layer, step, threads)
            return Pending(cast(Array, y))
        native, stream = self._native, self._stream_of(layer, "x", x)
        native.submit(layer, step, stream, wait)
        return Pending(cast(Array, y), None if wait else lambda: native.wait(stream), (x, ids, weights), self._lock)


class Handover:
    """Takes an engine's weights one tensor at a time, in any order. The keywords are those of `Experts`.

    `config` is a dict like config.json, which declares the layers. Without it, `declare` each one.
    """

    def __init__(self, config: Mapping[str, Any] | None = None, backend: str = "auto", **options: Any) -> None:
        self._progress = options.pop("progress", True)
        text = None if config is None else json.dumps(dict(config), default=_described)
        self._native, self._options = _native.Handover(text, _options_text(backend, options)), options

    def declare(self, number: int, **layer: Any) -> None:
        """Adds a layer, before its tensors. It needs `hidden`, `intermediate`, `experts`, `top_k` and `activation`.

        It may have `alpha`, `limit`, `caps`, `weight_on_input`, `quantization` (a quantization_config), `transposed`
        and `interleaved`.
        """
        self._native.declare(number, json.dumps(layer, default=_described))

    def wants(self, name: str) -> bool:
        """Whether a tensor of this name is of the routed experts, so that the engine need not load it too."""
        return self._native.wants(name)

    def push(self, name: str, tensor: Any) -> None:
        """Copies a numpy array, a torch tensor on any device, or `Blocks`, if it is of the routed experts.

        A router is copied too, to look ahead with. The engine still needs its own.
        """
        is_router = self._native.is_router(name) and not getattr(tensor, "is_meta", False)
        if self.wants(name) or is_router:
            _tensors.push(self._native, name, tensor)

    def finish(self) -> Experts:
        """Checks that no tensor is missing, and loads the experts."""
        experts = Experts.__new__(Experts)
        with _feedback.loading(self._progress) as show:
            experts._adopt(self._native.finish(show), self._options)
        return experts


def supports(format: str, hidden: int, intermediate: int, experts: int, top_k: int, **layer: Any) -> bool:
    """Whether such a layer can run in a format such as `nvfp4`. The keywords are those of `Handover.declare`."""
    layer = dict(activation="silu", hidden=hidden, intermediate=intermediate, experts=experts, top_k=top_k) | layer
    return _native.refusal(json.dumps(layer, default=_described), format) is None


def _options_text(backend: str, options: Mapping[str, Any]) -> str:
    given = {name: value for name, value in {"backend": backend, **options}.items() if value is not None}
    if isinstance(owned := given.get("experts"), range):
        if owned.step != 1:
            raise InputError(f"experts is {owned}; its step must be 1")
        given["experts"] = [owned.start, owned.stop]
    if given.get("limit") == float("inf"):
        given["limit"] = 0  # JSON has no infinity, and both mean no clamp
    for name, value in given.items():
        try:
            json.dumps(value, default=_plain, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"the option {name} cannot be {value!r}") from error
    return json.dumps(given, default=_plain)


def _described(value: Any) -> Any:
    """What a configuration in memory has beside JSON: nested configurations, numpy's numbers, and torch's types."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _plain(value: Any) -> Any:
    """An option that JSON lacks: a path, a collection, or numpy's number."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)
