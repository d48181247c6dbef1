from rig.host import GIB


def test_mig_instances_count_instead_of_their_card_under_a_type_of_their_own(host, show):
    split, whole = host.add_nvidia(2, pci={"numa_node": 1})
    small, large = split.split({1: "1g.10gb", 5: "3g.40gb"})

    view = show()

    parts = [view[f"{split.id}-mig2.0"], view[f"{split.id}-mig6.0"]]
    assert [
        (p["type"], p["uuid"], p["memory_bytes"], p["parent"], p["numa_node"]) for p in parts
    ] == [
        ("H100-MIG-1g.10gb", small.uuid, 10 * GIB, split.id, 1),
        ("H100-MIG-3g.40gb", large.uuid, 40 * GIB, split.id, 1),
    ]
    assert (view.gpus, view.codes(split)) == ((3, 3), ["partitioned"])
    assert view.offered == {whole.id, *(part["id"] for part in parts)}


def test_a_mig_card_with_no_instance_offers_nothing_and_says_why(host, show):
    empty, whole = host.add_nvidia(2)
    empty.split({})

    view = show()

    assert (view.offered, view.codes(empty)) == ({whole.id}, ["no_partitions"])


def test_without_privilege_the_card_loses_a_field_and_the_instance_is_asked(host, show):
    (gpu,) = host.add_nvidia()
    gpu.split({0: "1g.10gb"})
    gpu.fail(4, "nvmlDeviceGetMemoryInfo").fail(4, "nvmlDeviceGetMemoryInfo_v2")

    view = show()

    assert (view.gpus, view[gpu]["memory_bytes"]) == ((1, 1), None)
    assert view[f"{gpu.id}-mig1.0"]["memory_bytes"] == 10 * GIB
    assert "nvmlDeviceGetMemoryInfo" in view[gpu]["reasons"][1]["message"]


def test_reconfiguring_misses_nothing_and_a_cards_fault_is_its_instances(host, serve):
    (gpu,) = host.add_nvidia()
    gpu.split({0: "1g.10gb", 1: "1g.10gb", 2: "1g.10gb"})
    daemon = serve()
    assert daemon.settled().gpus == (3, 3)

    def none_missing(view):
        return all(device["health"] != "missing" for device in view.devices)

    gpu.split({0: "3g.40gb", 4: "3g.40gb"})
    daemon.until(
        lambda view: view.gpus == (2, 2) and "accelerator_type:H100-MIG-3g.40gb" in view.capacity,
        none_missing,
    )
    gpu.fail(15)
    assert daemon.until(lambda view: view.gpus == (0, 2)).codes(f"{gpu.id}-mig1.0") == ["lost"]
    gpu.set(mig=0).repair()
    assert daemon.until(lambda view: view.offered == {gpu.id}, none_missing).gpus == (1, 1)


def test_metax_dies_count_as_ray_counts_them_and_join_their_card_by_address(host, show):
    first, second = host.add_metax(2, name="MXC588", dies=2)
    dies = [
        c.add_part(f"die{n}", memory=32 * GIB, temperature=40 + n)
        for c in (first, second)
        for n in (0, 1)
    ]
    second.set(power_mw=99_000)
    dies[3].set(unavailable="die hang")

    view = show()

    parts = [view[f"{card.id}-die{n}"] for card in (first, second) for n in (0, 1)]
    assert [(p["index"], p["uuid"], p["type"]) for p in parts] == [
        (n, dies[n].uuid, "MXC588") for n in range(4)
    ]
    assert [p["readings"]["temperature_celsius"] for p in parts] == [40, 41, 40, 41]
    assert (view.gpus, view[second]["readings"]["power_watts"]) == ((3, 4), 99)


def test_a_hung_two_die_card_costs_its_two_dies(host, serve):
    bad, good = host.add_metax(2, name="MXC588", dies=2)
    for card in (bad, good):
        for n in (0, 1):
            card.add_part(f"die{n}", memory=32 * GIB)
    daemon = serve()
    daemon.settled()

    def spared(view):
        return {f"{good.id}-die0", f"{good.id}-die1"} <= view.offered and view.capacity["GPU"] == 4

    bad.fail("hang")
    daemon.until(lambda view: view.gpus == (2, 4), spared)
    bad.repair()
    daemon.until(lambda view: view.gpus == (4, 4), spared)


def test_sgpu_slices_have_a_type_of_their_own(host, show):
    sliced, whole = host.add_metax(2)
    sliced.set(sgpu=1)
    for number in (0, 3):
        sliced.add_part(f"sgpu{number}", memory=16 * GIB, compute=25, load=12)

    view = show()

    part = view[f"{sliced.id}-sgpu3"]
    assert (part["type"], part["index"], part["readings"]["utilization_ratio"]) == (
        "MXC500-sGPU-25c.16gb",
        1,
        0.12,
    )
    assert (view.gpus, view[whole]["index"]) == ((3, 3), 2)


def test_virtual_functions_count_instead_of_their_card(host, show):
    card = host.add_function("0000:40:00.0", 0x9999, 0x4001, 0x038000, "METAX")
    functions = [
        host.add_metax(
            name="MXC500 VF", address=f"0000:40:00.{n}", pci={"parent": card}, temperature=None
        )[0]
        for n in (1, 2)
    ]

    view = show()

    assert (view.gpus, view.codes(card)) == ((2, 2), ["partitioned"])
    assert {(view[f]["parent"], view[f]["type"]) for f in functions} == {(card, "MXC500 VF")}
    host.mxsml.uninstall()
    assert show().gpus == (0, 2)


def test_links_and_the_fabric_clique_are_reported(host, show):
    gpu, alone = host.add_nvidia(2, field91=18, peer="00000000:0A:00.0", fabric_state=3, clique=7)
    gpu.set(cluster=0xAB)

    device = show()[gpu]

    assert (device["link_peers"], device["readings"]["links_up"]) == (["0000:0a:00.0"], 18)
    assert device["fabric_clique"] == "abababab-abab-abab-abab-abababababab.7"
    assert show()[alone]["fabric_clique"] is None


def test_links_to_a_split_card_are_no_fault_while_it_is_there(host, serve):
    whole, split = host.add_nvidia(2, field91=18, links_down=0b111111)
    split.split({0: "1g.10gb"})
    daemon = serve()

    assert daemon.settled()[whole]["health"] == "healthy"
    split.unplug()
    daemon.until(lambda view: view.codes(whole) == ["link_down"])
