"""Under real Slurm, a GPU that fails beside running jobs comes back with no command typed."""

from rig.daemon import eventually
from rig.slurm import STAY, finish, has_run


def test_a_gpu_is_held_repaired_and_used_again_while_its_neighbours_jobs_run(
    host, serve, cli, slurm, smi, start_repair
):
    gpus = host.add_nvidia(3, persistence=1)
    host.install_cuda()
    (daemon := serve()).settled()
    slurm.settings.write_text('[slurm]\nisolate = "gpu"\n')
    slurm.start(cli("export", "slurm").stdout, "HealthCheckInterval=3", hooks=True)
    jobs = [slurm.submit("gpu:1", STAY) for _ in range(2)]
    eventually(lambda: all(has_run(slurm, job) for job in jobs), 60)
    for gpu in gpus[:2]:
        gpu.set(processes="77:1024")
    # A monitor blocks the reset until Slurm has the GPU held, so that this state is seen too.
    smi.monitors.append("dcgm")
    states = []
    smi.during = lambda cards: states.append(slurm.after_check())
    start_repair("--follow", grace="2s").says("following the daemon")

    gpus[2].announce(95)
    eventually(lambda: [*slurm.placeholders().values()] == ["2"] and not slurm.reservations(), 120)
    waiting = slurm.submit("gpu:1", STAY)
    smi.monitors.clear()

    eventually(lambda: has_run(slurm, waiting), 120)
    assert (slurm.folder / f"{waiting}.ran").read_text() == "2\n"
    assert (smi.resets, states) == ([[gpus[2].id]], ["mixed none"])
    assert (daemon.view()[gpus[2]]["repairs"]["repaired"], slurm.placeholders()) == (1, {})
    for gpu in gpus:
        gpu.set(processes=None)
    for job in (*jobs, waiting):
        finish(slurm, job)


def test_the_daemon_knows_while_the_node_is_drained(host, serve, cli, slurm):
    (gpu,) = host.add_nvidia()
    (daemon := serve()).settled()
    slurm.start(cli("export", "slurm").stdout, hooks=True)

    cli("cordon", gpu.id)
    assert slurm.after_check().startswith("drained")
    eventually(lambda: daemon.metric("node_reason", code="drained"))

    cli("uncordon", gpu.id)
    assert slurm.after_check() == "idle none"
    daemon.until(lambda view: not view.data["reasons"])
