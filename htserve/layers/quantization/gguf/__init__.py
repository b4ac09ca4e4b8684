"""GGUF weights in one flat buffer: loads them, decodes them and multiplies by them."""

from htserve.layers.quantization.gguf.activations import Activations
from htserve.layers.quantization.gguf.linear import Linear
from htserve.layers.quantization.gguf.loading import load_weights
from htserve.layers.quantization.gguf.weights import Weights

__all__ = ["Activations", "Linear", "Weights", "load_weights"]
