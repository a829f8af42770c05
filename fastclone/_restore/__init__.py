"""`Snapshot.restore`: a walk over the target beside the snapshot, which fills a write's plan."""
