"""Linear layers with 2:4 weights, and the functions that convert a model's layers."""
