"""How the commands call a running server, and the three that only ask it to change state."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

import httpx

from htserve.errors import UserError

CONNECT_SECONDS = 5


class Refused(UserError):
    """The server answered, with an error."""


class Client:
    """It waits for an answer as long as it takes, since a prompt may be long and `sleep` lets requests finish."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._model = model
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_keepalive_connections=0),  # llama.cpp hangs up after a stream, without saying so
            trust_env=False,  # a proxy is for the internet, and this server is at home
        )

    def call(self, method: str, path: str, field: str) -> Any:
        """The answer, which must have `field`: whatever else listens on a common port may speak JSON too."""
        with self._request(method, path) as response:
            answer = json.loads(response.read())
        if not (isinstance(answer, dict) and answer.get(field)):
            raise UserError(f"The answer from {self.url}{path} has no {field!r}. Check --url.")
        return answer

    def model(self) -> str:
        """The one that was named, or else the server's first, which is a library's default."""
        return self._model or str(self.call("GET", "/v1/models", "data")["data"][0]["id"])

    def about_model(self, path: str) -> str:
        return f"{path}?{urlencode({'model': self._model})}" if self._model else path

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a completion. The last has its usage."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._request("POST", path, body) as response:
            unfinished = b""
            for data in response.iter_bytes():  # `iter_lines` would also cut at a U+2028 inside a chunk
                *lines, unfinished = (unfinished + data).split(b"\n")
                for chunk in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in chunk:
                        raise Refused(chunk["error"]["message"])
                    yield chunk

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(
                method,
                self.url + path,
                content=json.dumps(body) if body else None,
                headers={"Content-Type": "application/json"},
            ) as response:
                if not response.is_success:
                    raise Refused(_explanation(response))
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
            raise UserError(f"No usable answer from {self.url}: {error}. Start a server, or check --url.") from None


def control(flags: Namespace) -> None:
    client = Client(flags.url, flags.api_key, flags.model)
    answer = client.call("POST", client.about_model(f"/{flags.command}"), "state")
    print(f"{flags.model or 'The server'} is {answer['state']}.")


def _explanation(response: httpx.Response) -> str:
    try:
        return str(json.loads(response.read())["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url} answered {response.status_code} {response.reason_phrase}. Check --url."
