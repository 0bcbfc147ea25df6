"""Attention for other libraries: `transformers` and `diffusers`. Neither is imported until its module is."""
