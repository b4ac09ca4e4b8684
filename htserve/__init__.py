"""htserve serves GGUF models on mismatched consumer GPUs. Its interface is the `htserve` command and its routes."""

__version__ = "0.1.0"
__all__ = ["__version__"]
