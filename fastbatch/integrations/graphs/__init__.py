"""Packs PyG's graphs, and builds its `Batch` objects."""
