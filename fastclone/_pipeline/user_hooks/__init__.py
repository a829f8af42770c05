"""Works out what a class's own copy hook did, and mends it. `settle` is the only way in."""
