"""A step as a torch operator, which `torch.compile` keeps whole and CUDA graphs replay."""

from __future__ import annotations

from typing import Any

import torch

from ftgen._errors import Error
from ftgen._experts import INSTANCES

SCHEMA = "(Tensor x, Tensor ids, Tensor weights, int instance, int layer, int? threads) -> Tensor"
_LIBRARY = torch.library.Library("ftgen", "DEF")


def _step(x: Any, ids: Any, weights: Any, instance: int, layer: int, threads: int | None) -> Any:
    if (experts := INSTANCES.get(instance)) is None:
        raise Error("the experts that this graph was compiled with have been freed")
    return experts._run(layer, x, ids, weights, None, threads)


def _like_x(x: torch.Tensor, *_: Any) -> torch.Tensor:
    is_kept = x.dtype in (torch.float16, torch.bfloat16)
    return x.new_empty(x.shape, dtype=x.dtype if is_kept else torch.float32)


def _refuse(*_: Any) -> Any:
    raise Error("ftgen computes no gradients: its experts are for inference")


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.likenesses = [(tensor.shape, tensor.dtype) for tensor in (inputs[0], inputs[2])]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    # The compiler traces this even if it is never run, so the refusal is an operator too.
    x, weights = (torch.ops.ftgen.gradient(gradient, shape).to(dtype) for shape, dtype in ctx.likenesses)
    return x, None, weights, None, None, None


# The second is for instances whose steps wait on the host, and so cannot be captured.
for _name, _tags in [("experts", ()), ("waiting_experts", (torch.Tag.cudagraph_unsafe,))]:
    _LIBRARY.define(_name + SCHEMA, tags=(torch.Tag.pt2_compliant_tag, *_tags))
    _LIBRARY.impl(_name, _step, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ftgen::{_name}", _like_x, lib=_LIBRARY)
    torch.library.register_autograd(f"ftgen::{_name}", _backward, setup_context=_keep_inputs, lib=_LIBRARY)
_LIBRARY.define("gradient(Tensor of_output, SymInt[] shape) -> Tensor")
_LIBRARY.impl("gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("ftgen::gradient", lambda of_output, shape: of_output.new_empty(shape), lib=_LIBRARY)


def is_needed(x: Any, weights: Any) -> bool:
    """Whether a tracer or autograd must see the step."""
    has_gradient = torch.is_grad_enabled() and any(getattr(array, "requires_grad", False) for array in (x, weights))
    return torch.compiler.is_compiling() or has_gradient


def call(experts: Any, layer: int, x: Any, ids: Any, weights: Any, threads: int | None) -> torch.Tensor:
    operator = torch.ops.ftgen.waiting_experts if x.is_cuda and not experts._is_capturable else torch.ops.ftgen.experts
    y: torch.Tensor = operator.default(
        x, torch.as_tensor(ids), torch.as_tensor(weights), experts._handle, layer, threads
    )
    return y
