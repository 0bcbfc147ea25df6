"""Modules that are imported as `xformers.ops.*`."""
