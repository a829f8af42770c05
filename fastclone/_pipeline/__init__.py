"""`clone`: the copy protocol under other rules. `steps` has its steps, in order."""
