import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """As in the daemon: on a busy machine, BLAS threads spend most of their time waiting."""
    with threadpool_limits(1):
        yield
