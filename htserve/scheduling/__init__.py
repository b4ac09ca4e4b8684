"""Admission, batching, page and slot accounting and the prefix tree, in integers only."""
