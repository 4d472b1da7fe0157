"""All that knows PyG, its private fields included."""
