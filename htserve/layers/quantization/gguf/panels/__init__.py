"""Quantized matrices on a CPU: their panels, a decoder for each type, and their products with int8 activations."""
