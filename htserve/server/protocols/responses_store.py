"""The conversations that a `previous_response_id` may continue. They are kept in memory alone."""

import threading
from collections import OrderedDict

from msgspec import json

from htserve.server.errors import ApiError
from htserve.server.protocols.responses_input import Item

MAX_STORED_BYTES = 128 << 20


class ResponseStore:
    """Each response has its whole conversation, so none needs another. The least recently used go first."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, bytes] = OrderedDict()
        self._n_bytes = 0
        self._lock = threading.Lock()  # a whole response is written off the event loop

    def put(self, id: str, items: list[Item]) -> None:
        data = json.encode(items)
        with self._lock:
            self._items[id] = data
            self._n_bytes += len(data)
            while self._n_bytes > MAX_STORED_BYTES:
                self._n_bytes -= len(self._items.popitem(last=False)[1])

    def get(self, id: str) -> list[Item]:
        with self._lock:
            if id not in self._items:
                message = f"Previous response with id {id!r:.80} not found. Send the whole conversation as input."
                raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")
            self._items.move_to_end(id)
            return json.decode(self._items[id], type=list[Item])
