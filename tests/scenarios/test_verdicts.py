"""The verdict that the API gives each device and the node, and whose fault it says it is."""

import json

import pytest


@pytest.mark.parametrize(
    ("state", "first", "second", "node", "status"),
    [
        ("sound", "fine", "fine", "fine", 0),
        ("hot", "fine", "fine", "fine", 0),
        ("lost", "faulty", "fine", "faulty", 1),
        ("lost and excluded", "faulty", "fine", "fine", 0),
        ("excluded", "held", "fine", "fine", 0),
        ("masked", "held", "fine", "fine", 0),
        ("cordoned", "held", "fine", "held", 1),
        ("lost and cordoned", "faulty", "fine", "faulty", 1),
        ("node cordoned", "held", "held", "held", 1),
        ("paused", "held", "held", "held", 3),
        ("hung", "unknown", "fine", "unknown", 3),
        ("no driver", "faulty", "faulty", "faulty", 1),
    ],
)
@pytest.mark.long
def test_each_command_gives_the_same_verdict(host, cli, show, state, first, second, node, status):
    gpu, other = host.add_nvidia(2)
    options = {"deadline": 1 if state == "hung" else 30}
    for word in state.split(" and "):
        {
            "sound": lambda: None,
            "hot": lambda: gpu.set(throttle=0x40),
            "lost": lambda: gpu.fail(15),
            "hung": lambda: gpu.fail("hang"),
            "no driver": lambda: host.nvml.fail(9),
            "excluded": lambda: options.update(exclude=gpu.id),
            "masked": lambda: options.update(env={"CUDA_VISIBLE_DEVICES": "1"}),
            "cordoned": lambda: cli("cordon", gpu.id),
            "node cordoned": lambda: cli("cordon"),
            "paused": lambda: cli("pause"),
        }[word]()

    view, done = show(**options), cli("check", "--json", "--timeout=1m", **options)

    assert (view[gpu]["verdict"], view[other]["verdict"], view.verdict) == (first, second, node)
    assert [d["own_fault"] for d in view.devices] == ["lost" in state, False]
    assert all(part["why"].isprintable() and part["why"] for part in (view.data, *view.devices))
    check = json.loads(done.stdout)
    assert (done.exit_code, check["verdict"], check["why"]) == (status, node, view.data["why"])


@pytest.mark.parametrize("is_own", [True, False])
def test_probation_keeps_the_verdict_and_whose_fault_it_was(host, serve, is_own):
    gpu, _ = host.add_nvidia(2)
    daemon = serve(recovery_polls=1000)
    daemon.settled()
    broken = gpu.fail(15) if is_own else host.nvml.fail(9)
    daemon.until(lambda view: view.verdict == "faulty")

    broken.repair()

    view = daemon.until(lambda view: view.codes(gpu) == ["recovering"])
    assert (view[gpu]["verdict"], view[gpu]["own_fault"]) == ("faulty", is_own)
    assert daemon.metric("node_verdict", verdict="faulty") == 1


@pytest.mark.long
def test_a_conviction_outlasts_a_renumbering(host, serve):
    gone, bad, _ = host.add_nvidia(3)
    daemon = serve(deadline=1, grace=3)
    daemon.settled()
    bad.fail("hang")
    daemon.until(lambda view: view[bad]["verdict"] == "faulty")

    gone.unplug()

    def is_no_mere_suspect(view):
        return view[bad]["verdict"] == "faulty" or view.codes(bad) == ["starting"]

    daemon.until(lambda view: view.codes(gone) == ["missing"], is_no_mere_suspect)
    view = daemon.after_polls(3, meanwhile=is_no_mere_suspect)
    assert view[bad]["verdict"] == "faulty"
    assert view[bad]["recent_faults"] == 1


@pytest.mark.long
def test_a_gpu_that_sleeps_is_woken_to_show_that_its_neighbour_is_at_fault(host, serve):
    sleeping, bad = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    host.write(f"{host.function(sleeping.id)}/power/runtime_status", "suspended")
    daemon.until(lambda view: view.codes(sleeping) == ["asleep"])

    bad.fail("hang")

    daemon.until(lambda view: view[bad]["own_fault"] and view.codes(sleeping) == ["asleep"])


def test_with_no_other_device_to_answer_a_hang_is_the_librarys(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()

    gpu.fail("hang")

    view = daemon.until(lambda view: view.verdict == "faulty")
    assert (view.state(), view[gpu]["own_fault"], view[gpu]["recent_faults"]) == (
        "timed_out",
        False,
        0,
    )
    gpu.repair()
    daemon.until(lambda view: view.verdict == "fine")
