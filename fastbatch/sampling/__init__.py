"""Which indices come when."""
