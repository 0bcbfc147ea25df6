"""Our names for `attn_implementation`."""

NAME = "fusedops"
FLASH_NAME = "fusedops_flash_2"
"""A model has this name while it runs code that looks for "flash" and a version in it."""
