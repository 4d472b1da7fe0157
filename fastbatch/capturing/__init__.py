"""`fastbatch.capture`: an ordinary step as a CUDA graph, or eagerly where that would differ."""
