"""The host side of `csrc/fmha/decode/` and `csrc/fmha/latent/`."""
