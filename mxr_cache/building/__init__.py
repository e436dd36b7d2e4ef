"""Making entries: compiling, comparing with the CPU and proving padding, for a caller who waits or in the builder."""
