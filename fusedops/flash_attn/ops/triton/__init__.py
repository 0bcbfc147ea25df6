"""The package in which FlashAttention keeps `rotary`."""
