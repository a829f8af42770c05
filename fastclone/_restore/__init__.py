"""`Snapshot.restore`: a walk over the target beside the snapshot, which fills a write's plan.

Throughout, `live` and `ours` name the target's side, and `saved` and `theirs` the snapshot's.
"""
