"""`NeighborLoader` and `LinkNeighborLoader`: a `Loader` of seeds, with a stage that samples."""
