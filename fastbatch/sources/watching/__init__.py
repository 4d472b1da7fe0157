"""Notices edits of a dataset, for `Loader` and `register`, for less than it costs to read it."""
