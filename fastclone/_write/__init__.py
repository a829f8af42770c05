"""Every in-place call: list both sides, pair them into a plan, check it, and write."""
