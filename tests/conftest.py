import gc
import os

import pytest

# The float64 reference multiplies small matrices, where BLAS threads only fight with each other and with test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(50_000)  # as the command does


@pytest.fixture(scope="session", autouse=True)
def one_worker_for_all_verifications():
    from ort_attention.verification.host import hosting

    with hosting():
        yield
