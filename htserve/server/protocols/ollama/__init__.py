"""Ollama's API."""

from fastapi import APIRouter

from htserve.server.errors import OLLAMA_PATH
from htserve.server.protocols.ollama import embeddings, generation, models

router = APIRouter(prefix=OLLAMA_PATH)
for module in generation, embeddings, models:
    router.include_router(module.router)
