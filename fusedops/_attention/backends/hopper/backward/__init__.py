"""The host side of `csrc/fmha/backward/`."""
