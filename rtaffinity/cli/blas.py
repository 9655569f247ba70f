"""NumPy's BLAS would start a spinning thread for each CPU, and our matrices are too small to gain."""

import os


def use_one_blas_thread() -> None:
    """Call it before NumPy loads. It bypasses `os.environ`, from which operators' commands get theirs."""
    os.putenv("OPENBLAS_NUM_THREADS", "1")
