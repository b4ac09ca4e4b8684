from tests.server.conftest import front, model, shared_front

__all__ = ["front", "model", "shared_front"]
