import os

# The float64 reference multiplies small matrices, where BLAS threads only fight with each other and with test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
