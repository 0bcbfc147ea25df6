"""The host side of `csrc/fmha/forward/`."""
