"""Attention over lists of keys, the selection of those keys, and the loss that trains it."""
