import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True)
def limit_blas_threads():
    """Multi-threaded BLAS is far slower on these small systems when other tests use the cores."""
    with threadpool_limits(1):
        yield
