import random

from htserve.scheduling.image import CacheImage, PageImage
from htserve.scheduling.routing import Bid, Prefixes, best


def bid(n_uncached=0, n_requests=0, speed=1.0, active_at=0.0):
    return Bid(n_uncached, n_requests, 8, speed, active_at)


def test_the_guess_is_the_longest_common_prefix_in_whole_pages():
    rng, prefixes, sent = random.Random(0), Prefixes(4, 10_000), [[]]
    for _ in range(200):
        prompt = rng.choice(sent)[: rng.randrange(40)] + rng.choices(range(3), k=rng.randrange(1, 20))
        common = max(n for other in sent for n in range(min(len(other), len(prompt)) + 1) if other[:n] == prompt[:n])
        assert prefixes.n_cached(prompt) == common // 4 * 4
        prefixes.add(prompt)
        sent.append(prompt)


def test_the_oldest_prompt_is_forgotten_from_its_end():
    prefixes, old, new = Prefixes(4, 10), list(range(32)), list(range(100, 120))
    prefixes.add(old)
    prefixes.add(new)
    assert (prefixes.n_cached(old), prefixes.n_cached(new)) == (20, 20)


def test_a_restored_cache_is_recognised():
    nodes = [PageImage(None, 7, (1, 2)), PageImage(0, 3, (3, 4)), PageImage(0, 5, (9, 9))]
    prefixes = Prefixes(2, 10)
    prefixes.add([5, 5])
    prefixes.reset(CacheImage(nodes).prefix_hashes())
    assert [prefixes.n_cached(prompt) for prompt in ([1, 2, 3, 4, 5], [1, 2, 9, 9], [3, 4], [5, 5])] == [4, 4, 0, 0]


def test_a_prefix_is_followed_unless_its_replica_is_much_busier():
    assert best([bid(n_uncached=64), bid()]) == 1
    assert best([bid(n_uncached=20_000), bid(n_requests=7)]) == 1
    assert best([bid(n_uncached=20_000), bid(n_requests=12)]) == 0
    assert best([bid(n_uncached=200), bid(n_requests=1)]) == 0


def test_new_work_follows_speed_and_then_idleness():
    n_requests = [0, 0]
    for _ in range(8):
        n_requests[best([bid(0, n_requests[0], speed=1), bid(0, n_requests[1], speed=3)])] += 1
    assert n_requests == [2, 6]
    assert best([bid(active_at=5), bid(active_at=3)]) == 1
