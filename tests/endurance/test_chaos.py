"""The daemon under random faults and repairs."""

from rig.chaos import STEPS, Chaos


def test_no_dead_device_is_offered_no_good_one_is_lost_and_nothing_stale_is_served(host, serve):
    Chaos(host, serve).run()


def test_harmless_trouble_never_makes_the_node_faulty(host, serve):
    chaos = Chaos(host, serve)

    chaos.run(STEPS // 4, harmless=True)

    assert not chaos.daemon.has_convicted()
    assert {device["recent_faults"] for device in chaos.daemon.view().devices} == {0}
