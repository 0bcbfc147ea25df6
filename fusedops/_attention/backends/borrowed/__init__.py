"""Kernels that PyTorch ships, behind the guards that its private operators lack."""
