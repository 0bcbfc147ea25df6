"""The host side of `csrc/fmha/tile_mask/`."""
