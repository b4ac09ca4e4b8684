"""A rank's process: its loop, caches, grammar masks and CUDA graphs."""
