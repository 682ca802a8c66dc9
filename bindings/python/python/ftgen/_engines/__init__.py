"""One adapter for each engine in Python. They do nothing unless `ftgen exec` has started the process."""
