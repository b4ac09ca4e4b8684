import random

from htserve.scheduling.shortlist import Shortlist


def test_it_keeps_the_low_ids_and_the_latest_used():
    shortlist = Shortlist(8)
    shortlist.follow_prompt([16 * 50, 16 * 60 + 3, 5, 16 * 50 + 1])
    shortlist.follow_output([16 * 50 + 9, 16 * 70])
    (news,) = shortlist.news()
    assert sorted(news.tiles) == [0, 1, 2, 3, 4, 5, 50, 70]
    shortlist.follow_output([16 * 50, 7])
    assert shortlist.news() == []


def test_it_is_dropped_while_the_output_misses_it():
    shortlist, rng = Shortlist(4096), random.Random(0)
    assert shortlist.pays and not Shortlist(0).pays
    shortlist.follow_output(rng.randrange(100_000, 240_000) for _ in range(20))
    assert not shortlist.pays
    shortlist.follow_output(rng.randrange(40_000) for _ in range(300))
    assert shortlist.pays
