"""Schemathesis makes requests from /openapi.json, valid and not. None may get a 5xx."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.slow
@pytest.mark.parametrize("mode", list(GenerationMode))
def test_no_request_is_a_server_error(front, mode):
    description = front.http.get("/openapi.json").json()
    api = schemathesis.openapi.from_dict(description)
    statuses = set()
    for path, methods in description["paths"].items():
        if "requestBody" not in methods.get("post", {}):
            continue

        @settings(SEEDED, max_examples=20, phases=[Phase.generate])
        @given(api[path]["POST"].as_strategy(generation_mode=mode))
        def ask(case):
            reply = case.call(base_url=front.url)
            assert reply.status_code < 500 and b"htserve failed" not in reply.content
            statuses.add(reply.status_code)

        ask()
    assert (200 if mode == GenerationMode.POSITIVE else 400) in statuses
