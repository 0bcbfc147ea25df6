"""Attention on 8-bit inputs and quantised caches."""
