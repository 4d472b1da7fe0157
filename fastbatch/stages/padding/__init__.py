"""Batches of a fixed shape: their budgets, their layout, refilling them, and undoing them."""
