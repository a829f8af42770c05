"""What leans on the private parts of torch or CPython, a file per subject."""
