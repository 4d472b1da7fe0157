"""Sampling joined to stores."""
