"""`nodetally device-plugin`, between a stand-in for NVIDIA's plugin and one for the kubelet."""

import contextlib
import random
import signal

import grpc
import pytest

from rig.daemon import COMMAND, eventually, run
from rig.kubelet import GPU, DeviceManager
from rig.nvidia_plugin import OPTIONS, NvidiaPlugin
from rig.programs import free_port, running
from rig.wire import packed


class Scene:
    def __init__(self, host, stack):
        self.host, self._stack = host, stack
        self.kubelet = DeviceManager(host).start()
        self.socket = self.kubelet.folder / "nodetally/kubelet.sock"
        stack.callback(self.kubelet.stop)
        self.relays = []

    def relay(self):
        log = self.host.folder / f"relay-{free_port()}.log"
        started = running(log, *COMMAND, "device-plugin", env=self.host.environment())
        self.relays.append(relay := self._stack.enter_context(started))
        relay.says("device plugins can register")
        return relay

    def plugin(self, ids, folder=None, **options):
        plugin = NvidiaPlugin(folder or self.kubelet.folder, self.socket, ids, **options)
        return self._stack.enter_context(plugin)


@pytest.fixture
def scene(host):
    with contextlib.ExitStack() as stack:
        yield (scene := Scene(host, stack))
    for relay in scene.relays:
        assert "Traceback" not in relay.log, relay.log


def uuids(gpus):
    return [gpu.uuid for gpu in gpus]


def lose(gpu, daemon):
    """The daemon must have read a GPU once to know its UUID."""
    daemon.until(lambda view: gpu.id in view.offered)
    gpu.fail(15)
    daemon.until(lambda view: view[gpu]["verdict"] == "faulty")


def test_one_bad_gpu_costs_one_gpu_until_it_is_repaired(host, serve, scene):
    bad, *good = gpus = host.add_nvidia(8)
    serve().settled()
    relay, plugin, kubelet = scene.relay(), scene.plugin(uuids(gpus)), scene.kubelet
    kubelet.comes_to(uuids(gpus))
    assert kubelet.admit() == {"NVIDIA_VISIBLE_DEVICES": bad.uuid}

    bad.fail(15)
    kubelet.comes_to(uuids(good))
    assert kubelet.admit() == {"NVIDIA_VISIBLE_DEVICES": good[0].uuid}
    assert len(kubelet.lists[GPU][-1]) == 8
    assert f"{bad.id} is faulty" in relay.log

    bad.repair()
    kubelet.comes_to(uuids(gpus))
    assert ([len(ids) for ids in kubelet.history()], plugin.starts) == ([8, 7, 8], 1)


def test_all_but_health_passes_unchanged(host, serve, scene):
    (gpu,) = host.add_nvidia()
    lose(gpu, serve())
    scene.relay()
    scene.plugin([gpu.uuid, "GPU-of-nobody"])
    kubelet = scene.kubelet
    kubelet.comes_to(["GPU-of-nobody"])

    assert kubelet.registrations[GPU][4] == [OPTIONS]
    assert kubelet.call("GetDevicePluginOptions", b"") == OPTIONS
    assert kubelet.call("PreStartContainer", packed(gpu.uuid)) == b""
    assert [device[3] for device in kubelet.lists[GPU][-1]] == [[packed(packed(1))]] * 2
    with pytest.raises(grpc.RpcError) as refusal:
        kubelet.call("Allocate", packed(packed("GPU-x")))
    assert (refusal.value.code().name, refusal.value.details()) == (
        "UNKNOWN",
        "unknown device: GPU-x",
    )


def test_a_person_can_hold_a_gpu_and_the_plugins_own_verdict_stands(host, serve, cli, scene):
    cordoned, excluded, marked, good = gpus = host.add_nvidia(4)
    serve(exclude=excluded.uuid).settled()
    scene.relay()
    plugin, kubelet = scene.plugin(uuids(gpus)), scene.kubelet
    kubelet.comes_to(uuids([cordoned, marked, good]))

    plugin.hear_xid(marked.uuid)
    cli("cordon", cordoned.id)
    cli("cordon", marked.id)
    kubelet.comes_to([good.uuid])

    cli("uncordon", marked.id)
    cli("uncordon", cordoned.id)
    kubelet.comes_to(uuids([cordoned, good]))


def test_replicas_and_mig_instances_follow_their_device(host, serve, cli, scene):
    shared, other, split = host.add_nvidia(3)
    first, second = split.split({0: "1g.10gb", 1: "1g.10gb"})
    serve().settled()
    scene.relay()
    replicas = {gpu: [f"{gpu.uuid}::{n}" for n in range(12)] for gpu in (shared, other)}
    # With `migStrategy: none` the plugin lists a card that is split as a whole one.
    scene.plugin([*replicas[shared], *replicas[other], split.uuid])
    scene.plugin([first.uuid, f"{second.uuid}::0"], resource=(mig := "nvidia.com/mig-1g.10gb"))
    kubelet = scene.kubelet
    kubelet.comes_to([first.uuid, f"{second.uuid}::0"], mig)

    shared.fail(15)
    cli("cordon", second.uuid)
    kubelet.comes_to([first.uuid], mig)
    kubelet.comes_to([*replicas[other], split.uuid])

    split.fail(15)
    kubelet.comes_to([], mig)
    kubelet.comes_to(replicas[other])


def test_a_suspect_and_a_daemon_that_is_away_change_nothing_even_after_a_restart(
    host, serve, scene
):
    bad, suspect, good = gpus = host.add_nvidia(3)
    lose(bad, daemon := serve(grace="1h"))
    relay, kubelet = scene.relay(), scene.kubelet
    scene.plugin(uuids(gpus))
    kubelet.comes_to(uuids([suspect, good]))
    before = len(kubelet.history())

    suspect.fail("hang")
    daemon.until(lambda view: view[suspect]["verdict"] == "unknown")
    daemon.after_polls(10)
    daemon.stop()
    relay.says("nothing is changed")
    relay.kill()
    eventually(lambda: kubelet.healthy() is None)
    scene.relay()
    kubelet.comes_to(uuids([suspect, good]))
    assert all(ids == {suspect.uuid, good.uuid} for ids in kubelet.history()[before:])

    bad.repair()
    suspect.repair()
    serve(listen=f"127.0.0.1:{daemon.port}")
    kubelet.comes_to(uuids(gpus))


def test_unenforced_it_passes_health_through(host, serve, scene):
    bad, marked = gpus = host.add_nvidia(2)
    lose(bad, daemon := serve())
    relay, plugin = scene.relay(), scene.plugin(uuids(gpus))
    scene.kubelet.comes_to([marked.uuid])

    daemon.stop()
    trial = serve(listen=f"127.0.0.1:{daemon.port}", enforce=False)
    plugin.hear_xid(marked.uuid)

    scene.kubelet.comes_to([bad.uuid])
    relay.says("enforce is false")

    # Not even its own restart, with no daemon to ask, may cost a trial anything.
    plugin.has_lost_gpu = True
    trial.stop()
    relay.terminate()
    eventually(lambda: scene.kubelet.healthy() is None and relay.poll() is not None)
    scene.relay()
    scene.kubelet.comes_to([bad.uuid])


def test_with_a_lost_gpu_pods_are_admitted_even_after_the_kubelet_restarts(host, serve, scene):
    lost, good = gpus = host.add_nvidia(2)
    serve().settled()
    scene.relay()
    plugin, kubelet = scene.plugin(uuids(gpus)), scene.kubelet
    kubelet.comes_to(uuids(gpus))
    lost.fail(15)
    plugin.has_lost_gpu = True
    kubelet.comes_to([good.uuid])

    for _ in range(2):
        assert kubelet.admit() == {"NVIDIA_VISIBLE_DEVICES": good.uuid}
        kubelet.start()
        kubelet.comes_to([good.uuid])

    assert (kubelet.history(), plugin.starts) == ([{good.uuid}], 1)
    # No list from before those restarts is left to swallow this.
    plugin.hear_xid(good.uuid)
    kubelet.comes_to([])


def test_with_a_lost_gpu_the_relays_own_restart_spares_the_plugin(host, serve, scene):
    lost, good = gpus = host.add_nvidia(2)
    serve().settled()
    relay, plugin, kubelet = scene.relay(), scene.plugin(uuids(gpus)), scene.kubelet
    kubelet.comes_to(uuids(gpus))
    lost.fail(15)
    plugin.has_lost_gpu = True
    kubelet.comes_to([good.uuid])

    for how in (signal.SIGTERM, signal.SIGKILL):
        relay.send_signal(how)
        eventually(lambda: kubelet.healthy() is None)
        relay.wait()
        relay = scene.relay()
        kubelet.comes_to([good.uuid])
        assert kubelet.admit() == {"NVIDIA_VISIBLE_DEVICES": good.uuid}
        # This deletes the plugin's socket.
        kubelet.start().comes_to([good.uuid])

    assert plugin.starts == 1


def test_with_no_gpu_out_its_restart_leaves_no_list_to_swallow_the_plugins_news(host, serve, scene):
    (gpu,) = host.add_nvidia()
    serve()
    relay, plugin = scene.relay(), scene.plugin([gpu.uuid])
    scene.kubelet.comes_to([gpu.uuid])

    relay.terminate()
    relay.wait()
    scene.relay()
    eventually(lambda: plugin.starts == 2)
    plugin.hear_xid(gpu.uuid)

    eventually(lambda: scene.kubelet.history()[-1] == set())


def test_its_restart_keeps_the_plugins_marks_and_hears_later_ones(host, serve, scene):
    marked, later, good = gpus = host.add_nvidia(3)
    serve().settled()
    relay, plugin, kubelet = scene.relay(), scene.plugin(uuids(gpus)), scene.kubelet
    kubelet.comes_to(uuids(gpus))
    plugin.hear_xid(marked.uuid)
    kubelet.comes_to(uuids([later, good]))

    relay.terminate()
    eventually(lambda: kubelet.healthy() is None and relay.poll() is not None)
    scene.relay()
    kubelet.comes_to(uuids([later, good]))
    plugin.hear_xid(later.uuid)

    kubelet.comes_to([good.uuid])
    assert plugin.starts == 1


def test_a_gpu_that_is_lost_while_our_pod_is_away_costs_one_gpu(host, serve, scene):
    lost, good = gpus = host.add_nvidia(2)
    (daemon := serve()).settled()
    relay, plugin, kubelet = scene.relay(), scene.plugin(uuids(gpus)), scene.kubelet
    kubelet.comes_to(uuids(gpus))
    relay.terminate()
    daemon.stop()
    eventually(lambda: kubelet.healthy() is None and relay.poll() is not None)

    lost.fail(15)
    plugin.has_lost_gpu = True
    scene.relay()
    serve(listen=f"127.0.0.1:{daemon.port}")

    kubelet.comes_to([good.uuid])
    assert plugin.starts == 1


def test_it_outlives_restarts_in_any_order(host, serve, scene):
    bad, good = gpus = host.add_nvidia(2)
    lose(bad, serve())
    kubelet, chance = scene.kubelet, random.Random(1)
    parts = {"relay": scene.relay(), "plugin": scene.plugin(uuids(gpus), retry_seconds=1)}

    def stop_relay():
        parts["relay"].send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
        parts["relay"].wait()

    stop = {
        "kubelet": kubelet.stop,
        "relay": stop_relay,
        "plugin": lambda: parts["plugin"].__exit__(),
    }
    start = {
        "kubelet": kubelet.start,
        "relay": scene.relay,
        "plugin": lambda: scene.plugin(uuids(gpus), retry_seconds=1),
    }

    for _ in range(12):
        kubelet.comes_to([good.uuid])
        assert all(bad.uuid not in ids for ids in kubelet.history())
        names = chance.sample(sorted(stop), chance.randint(1, 3))
        for name in names:
            stop[name]()
        eventually(lambda: kubelet.healthy() is None)
        for name in chance.sample(names, len(names)):
            parts[name] = start[name]()

    kubelet.comes_to([good.uuid])
    assert kubelet.admit() == {"NVIDIA_VISIBLE_DEVICES": good.uuid}


def test_it_registers_again_when_the_kubelet_hangs_up(host, serve, scene):
    (gpu,) = host.add_nvidia()
    serve()
    relay = scene.relay()
    scene.plugin([gpu.uuid])
    scene.kubelet.comes_to([gpu.uuid])

    scene.kubelet.hang_up()

    relay.says("is registered", times=2)
    scene.kubelet.comes_to([gpu.uuid])


def test_a_plugin_that_is_given_our_folder_and_goes_by_address_is_relayed(host, serve, scene):
    bad, good = gpus = host.add_nvidia(2)
    serve().settled()
    scene.relay()
    scene.plugin([gpu.id for gpu in gpus], scene.socket.parent, resource="example.com/gpu")

    bad.fail(15)

    scene.kubelet.comes_to([good.id], "example.com/gpu")


def test_a_spoilt_memory_is_said_and_a_second_relay_is_refused(host, serve, scene):
    (gpu,) = host.add_nvidia()
    serve()
    host.write("var/lib/kubelet/device-plugins/nodetally/withdrawn.json", '{"out": 3')
    relay = scene.relay()
    scene.plugin([gpu.uuid])
    scene.kubelet.comes_to([gpu.uuid])

    second = run(host, "device-plugin")

    assert "withdrawn.json cannot be read" in relay.log
    assert (second.returncode, "another `nodetally device-plugin`" in second.stderr) == (2, True)
    assert scene.kubelet.admit() == {"NVIDIA_VISIBLE_DEVICES": gpu.uuid}
