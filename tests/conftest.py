import os

# The float64 reference multiplies small matrices, where BLAS threads only fight with each other and with test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "smoke: a few cases that touch every kernel path, for slow tools like sanitizers"
    )
