"""The switching policy, on a clock that is only a number."""

import random
from collections import Counter

import pytest

from htserve.engine.switching import MAX_LINGER_MS, MAX_TURN_MS, Move, Switcher, Tenant
from htserve.planning.room import Footprint

LOAD_MS = 2000
LATER = 10 * MAX_TURN_MS


def switcher_of(card, ram=1000, max_running=4, **sizes):
    """A model of size n takes n of the card, asleep 1, and preloaded n - 1. It takes 1 of RAM, or with (n, r) r."""
    switcher = Switcher({"card": card, "ram": ram}, max_running)
    for name, size in sizes.items():
        on_card, in_ram = size if isinstance(size, tuple) else (size, 1)
        switcher.tenants[name] = Tenant(Footprint(*({"card": n, "ram": in_ram} for n in (on_card, 1, on_card - 1))))
    return switcher


def use(switcher, *names, now=0):
    """One request for each model in turn, long after the one before. Returns the moves for the last."""
    for name in names:
        now, moves = now + LATER, []
        switcher.arrive(0, name)
        while not switcher.admit(now):
            moves.append(switcher.next_move(now))
            if moves[-1].to == "running" and switcher.loaded(name, now, LOAD_MS):
                break
        switcher.leave(0, now)
    return moves


def test_models_that_fit_together_run_together():
    assert use(switcher_of(24, chat=20, embedder=2), "chat", "embedder", "chat") == []


def test_the_least_recently_used_sleeps_when_too_many_would_run():
    moves = use(switcher_of(24, max_running=2, a=2, b=2, c=2), "a", "b", "a", "c")
    assert moves == [("b", "asleep"), ("c", "running")]


def test_a_small_model_stays_if_its_going_would_not_help():
    moves = use(switcher_of(24, embedder=2, a=20, b=20), "embedder", "a", "b")
    assert moves == [("a", "asleep"), ("b", "running")]


@pytest.mark.parametrize(
    ("card", "ram", "rest"), [(11, 40, "asleep"), (10, 40, "parked"), (11, 28, "parked")], ids=["room", "card", "ram"]
)
def test_a_model_parks_when_the_card_or_ram_is_short(card, ram, rest):
    assert use(switcher_of(card, ram, a=(10, 18), b=(10, 18)), "a", "b") == [("a", rest), ("b", "running")]


def test_the_oldest_sleeper_parks_to_let_another_sleep():
    moves = use(switcher_of(11, a=10, b=10, c=10), "a", "b", "c")
    assert moves == [("a", "parked"), ("b", "asleep"), ("c", "running")]


@pytest.mark.parametrize(("ram", "is_asleep", "successor"), [(3, True, "a"), (2, True, None), (3, False, None)])
def test_a_sleeper_loads_while_another_parks_only_if_both_fit_meanwhile(ram, is_asleep, successor):
    switcher = switcher_of(10, ram, a=10, b=(5, 2))
    switcher.tenants["a"].residence = "asleep" if is_asleep else "parked"
    switcher.tenants["b"].residence = "running"
    switcher.arrive(0, "a")
    assert switcher.next_move(LATER) == ("b", "parked")
    assert switcher.successor("b") == successor


def test_a_sleeper_loads_early_only_beside_the_last_model_to_park():
    switcher = switcher_of(10, a=10, b=4, c=4)
    use(switcher, "b", "c")
    switcher.tenants["a"].residence = "asleep"
    switcher.arrive(0, "a")
    assert [switcher.successor(switcher.next_move(9 * LATER).name) for _ in "bc"] == [None, "a"]


def test_a_model_beyond_the_capacity_runs_alone():
    assert use(switcher_of(10, small=1, huge=12), "small", "huge") == [("small", "parked"), ("huge", "running")]


def test_a_model_takes_requests_during_its_turn_and_then_drains():
    switcher = switcher_of(11, a=10, b=10)
    switcher.arrive(1, "a")
    assert switcher.loaded("a", 0, LOAD_MS) == [1]
    switcher.arrive(2, "b")
    switcher.arrive(3, "a")
    assert switcher.admit(LOAD_MS) == [3]
    switcher.arrive(4, "a")
    assert (switcher.admit(LATER), switcher.next_move(LATER)) == ([], None)
    switcher.leave(1, LATER)
    switcher.leave(3, LATER)
    assert [switcher.next_move(LATER) for _ in range(2)] == [("a", "asleep"), ("b", "running")]
    assert switcher.loaded("b", LATER, LOAD_MS) == [2]


def test_a_model_opens_again_when_its_rival_gives_up():
    switcher = switcher_of(11, a=10, b=10)
    use(switcher, "a")
    switcher.arrive(1, "b")
    switcher.arrive(2, "a")
    assert switcher.admit(2 * LATER) == []
    switcher.leave(1, 2 * LATER)
    assert switcher.admit(2 * LATER) == [2]


def test_an_idle_model_lingers_only_briefly():
    switcher = switcher_of(11, a=10, b=10)
    use(switcher, "a")
    switcher.arrive(1, "b")
    assert switcher.next_move(LATER + MAX_LINGER_MS - 1) is None
    assert switcher.next_move(LATER + MAX_LINGER_MS) == Move("a", "asleep")


def simulate(switcher, choose, n_clients, reply_ms, check=lambda: None):
    """Ten minutes of clients that ask again as soon as they are answered. Returns the loads, replies and waits."""
    asked, ends, loading, loads, replies, waits = {}, {}, None, 0, Counter(), []
    for now in range(0, 600_000, 100):
        admitted = []
        if loading and now >= loading[1]:
            admitted, loading = switcher.loaded(loading[0], now, LOAD_MS), None
        for client in range(n_clients):
            if client not in asked:
                asked[client] = choose(client), now
                switcher.arrive(client, asked[client][0])
            elif ends.get(client, now + 1) <= now:
                switcher.leave(client, ends.pop(client))
                replies[asked.pop(client)[0]] += 1
        for client in admitted + switcher.admit(now):
            ends[client] = now + reply_ms()
            waits.append(now - asked[client][1])
        if not loading and (move := switcher.next_move(now)) and move.to == "running":
            loading, loads = (move.name, now + LOAD_MS), loads + 1
        assert all(switcher.tenants[asked[client][0]].residence == "running" for client in ends)
        check()
    return loads, replies, waits + [now - since for client, (_, since) in asked.items() if client not in ends]


def test_two_clients_that_want_different_models_do_not_thrash():
    loads, replies, _ = simulate(switcher_of(11, a=10, b=10), "ab".__getitem__, 2, lambda: 500)
    assert loads * LOAD_MS <= 600_000 / 4
    assert min(replies.values()) > 5 * loads and max(replies.values()) < 1.1 * min(replies.values())


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_keeps_within_the_room_and_starves_nobody(seed):
    rng = random.Random(seed)
    sizes = {name: (rng.randint(2, 20), rng.randint(1, 18)) for name in "abcde"}
    switcher = switcher_of(22, 30, max_running := rng.randint(1, 3), **sizes)

    def check():
        present = [tenant for tenant in switcher.tenants.values() if tenant.residence != "parked"]
        held = sum((Counter(getattr(tenant.footprint, tenant.residence)) for tenant in present), Counter())
        assert held["card"] <= 22 and held["ram"] <= 30
        assert sum(tenant.residence == "running" for tenant in present) <= max_running

    def choose(client):
        return rng.choices("abcde", [20, 5, 1, 1, 1])[0]

    _, replies, waits = simulate(switcher, choose, 8, lambda: rng.randint(100, 3000), check)
    assert replies.keys() == sizes.keys()
    assert max(waits) <= len(sizes) * (5 * LOAD_MS + 3000 + 200)  # every model's load, turn and last reply
