"""What happens between a store's data and its batches: transforms, layouts and padding."""
