"""Which samples come when: an order, a cut into batches, and a split among the ranks."""
