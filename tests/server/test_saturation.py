from msgspec import msgpack

from htserve.messages import Saturated
from htserve.runtime.channel import ToFront


def test_status_and_metrics_add_up_what_the_ranks_clipped(front, monkeypatch):
    monkeypatch.setattr(front.supervisor.readings, "n_saturated", 0)
    for n_values in 3, 4:
        front.ranks._receive(msgpack.decode(msgpack.encode(Saturated(n_values)), type=ToFront))
    assert front.http.get("/status").json()["saturated_values"] == 7
    assert "htserve_saturated_values_total 7.0" in front.http.get("/metrics").text
