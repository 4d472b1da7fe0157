"""The loaders, and the one loop that joins an epoch to a store."""
