"""Measurements of the product. Run one as `python -m benchmarks.NAME`."""
