"""Stores: making them, and turning their indices into batches."""
