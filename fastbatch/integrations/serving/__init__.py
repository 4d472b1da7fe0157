"""Serves a stock `DataLoader` from stores, by the `Rules` of the library that it is of."""
