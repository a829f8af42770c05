"""`Snapshot.restore`: rolling a group of objects back, on top of an in-place update."""
