"""Prefill's products in int8 (W8A8), with both operands rotated by a Hadamard transform to spread their outliers."""
