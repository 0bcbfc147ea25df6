"""Chooses a call's backend and plans its kernels. Caches make a warm call cheap."""
