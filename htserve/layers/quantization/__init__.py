"""Weights that stay quantized, and the products with them."""
