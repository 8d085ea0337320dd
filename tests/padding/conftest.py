from tests.product.conftest import command

__all__ = ["command"]
