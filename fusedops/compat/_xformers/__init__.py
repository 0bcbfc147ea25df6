"""Modules that are imported as `xformers.*`, once that shim is installed."""
