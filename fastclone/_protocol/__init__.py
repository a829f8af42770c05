"""The copy protocol, as the standard library has it."""
