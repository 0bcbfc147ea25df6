"""From a call to its planned kernels: which backend serves, and the caches that make a warm call cheap."""
