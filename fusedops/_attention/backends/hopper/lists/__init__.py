"""Attention over lists of keys on Hopper, and the selection of those keys."""
