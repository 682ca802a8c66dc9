"""Generated CPU and GPU kernels for the expert layers of Mixture-of-Experts models.

experts = ftgen.Experts(model, backend="auto")
y = experts.forward(layer, x, ids, weights)
"""

from ftgen import hf
from ftgen._errors import Error, InputError
from ftgen._experts import Experts, Layer, Pending
from ftgen._native import __version__

__all__ = ["Error", "Experts", "InputError", "Layer", "Pending", "__version__", "hf"]
