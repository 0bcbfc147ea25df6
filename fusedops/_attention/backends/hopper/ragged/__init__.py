"""The host side of `csrc/fmha/ragged/`."""
