"""Sources of latency samples."""
