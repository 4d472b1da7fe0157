"""Stores as safetensors files. docs/file-format.md describes them."""
