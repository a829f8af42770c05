"""Writing into tensors that exist: list both sides, pair them, check everything, then write."""
