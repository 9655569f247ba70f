"""A real machine behind the trial loop: what `demo`, `tune` and the daemon share."""
