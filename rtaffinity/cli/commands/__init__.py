"""One module for each command, named after it, with the command as `command`.

`--help` loads them all, so each imports what is slow to load inside its function.
"""
