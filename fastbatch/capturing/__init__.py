"""`fastbatch.capture`: runs an ordinary step as a CUDA graph, or eagerly where that would differ."""
