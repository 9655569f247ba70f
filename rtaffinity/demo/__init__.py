"""The paper's mixed-critical system as real processes, and the comparison that `demo` runs on it."""
