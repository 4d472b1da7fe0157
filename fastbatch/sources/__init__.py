"""A dataset -> columns, and the recipe that rebuilds a batch from them."""
