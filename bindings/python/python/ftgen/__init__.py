"""Generated CPU and GPU kernels for the expert layers of Mixture-of-Experts models.

experts = ftgen.Experts(model, backend="auto")
y = experts.forward(layer, x, ids, weights)
"""

from ftgen import hf
from ftgen._errors import Error, InputError
from ftgen._experts import Experts, Handover, Layer, Pending, supports
from ftgen._native import __version__
from ftgen._tensors import Blocks

__all__ = ["Blocks", "Error", "Experts", "Handover", "InputError", "Layer", "Pending", "__version__", "hf", "supports"]
