"""fastclone's benchmark. `python -m bench --help` lists the suites."""
