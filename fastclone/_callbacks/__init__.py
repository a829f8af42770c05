"""What the callbacks for Lightning and transformers have in common. Start at `run`."""
