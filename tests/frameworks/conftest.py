from ..cluster.conftest import lab

__all__ = ["lab"]
