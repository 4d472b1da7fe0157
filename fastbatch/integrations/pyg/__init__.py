"""fastbatch inside PyG's and torch's own loaders."""
