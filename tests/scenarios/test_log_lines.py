"""What each line of the kernel log costs. The lines follow the drivers' sources; none is a capture.

In a line, `@` stands for the card's address, and `~` for that address without its function.
"""

import pytest

from rig import vendors

FINE = "healthy", []
WORDS = "(0x004505c6 0x00000000 0x00000000 0x00000000 0x00000000 0x00000000)"
XID = "NVRM: Xid (PCI:~): "
ACTION = XID + "154, GPU recovery action changed from "
AMD = "amdgpu @: amdgpu: "
OVER_LIMIT = AMD + "RAS records:130 exceed threshold:128"
FATAL_AER = "pcieport 0000:00:02.0: AER: Uncorrectable (Fatal) error message received from @"
BUS_ERROR = "nvidia @: PCIe Bus Error: severity=%s, type=Transaction Layer, (Receiver ID)"
FIRMWARE = "{1}[Hardware Error]: event severity: %s"


def out(*codes):
    return "unhealthy", list(codes)


def degraded(*codes):
    return "degraded", list(codes)


NVIDIA = {
    "NVRM: Xid (~): 8, Channel 00000001": degraded("xid_8"),
    XID + "79, GPU has fallen off the bus.": out("xid_79"),
    XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.": out("xid_79"),
    XID + "95, pid=77, Uncontained: LTC TAG (0x2, 0x1). RST: Yes, D-RST: No": out("xid_95"),
    "NVRM: Xid (PCI:~ GPU-I:05): 94, pid=77, Contained: CE User Channel (0x9). RST: No": degraded(
        "xid_94"
    ),
    "NVRM: Xid (PCI:~ GPU-I:05 GPU-CI:00): 31, pid=77, name=ray::WorkerDict, Ch 00000008": FINE,
    "NVRM: GPU at PCI:~: GPU-00000000-0000-0000-0000-000000000007": FINE,
    XID + "13, pid=77, name=python3, Graphics Exception": FINE,
    XID + "43, pid=77, name=python3, Ch 00000008": FINE,
    XID + "45, pid=77, name=python3, Ch 00000010 caused by previous Xid 48": FINE,
    XID + "63, pid=77, Row Remapper: New row marked for remapping": FINE,
    XID + "92, High single-bit ECC error rate": FINE,
    "NVRM: GPU @: GPU has fallen off the bus.": out("xid_79"),
    (XID + "79, GPU has fallen off the bus.", "NVRM: GPU @: GPU has fallen off the bus."): out(
        "xid_79"
    ),
    (
        r"NVRM: The NVIDIA GPU @\x0aNVRM: (PCI ID: 10de:2684) installed in this system has\x0a"
        "NVRM: fallen off the bus and is not responding to commands."
    ): out("probe_failed"),
    "NVRM: The NVIDIA probe routine failed for 1 device(s).": FINE,
    (
        "NVRM: GPU @: RmInitAdapter failed! (0x62:0x65:1784)",
        "NVRM: GPU @: rm_init_adapter failed, device minor number 0",
    ): out("init_failed"),
    XID + f"149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 {WORDS}": out("xid_149"),
    XID + f"149, NETIR  Fatal   XC0 i0 Link -1 {WORDS}": out("xid_149"),
    XID + f"145, pid=77, name=python3, RLW_RXPIPE Nonfatal XC0 i0 Link 13 {WORDS}": FINE,
    ACTION + "0x0 (None) to 0x1 (GPU Reset Required)": out("reset_required"),
    ACTION + "0x0 (None) to 0x2 (Node Reboot Required)": out("reboot_required"),
    ACTION + "0x0 (None) to 0x2 (OS Reboot)": out("reboot_required"),
    ACTION + "0x0 (None) to 0x3 (Drain P2P)": degraded("recovery_advised"),
    ACTION + "0x4 (Drain and Reset) to 0x1 (GPU Reset Required)": out("reset_required"),
    (
        XID + "48, pid=77, An uncorrectable double bit error",
        ACTION + "0x0 (None) to 0x1 (GPU Reset Required)",
        ACTION + "0x1 (GPU Reset Required) to 0x0 (None)",
    ): FINE,
}
# A process has 15 characters for its name, and drivers print it.
CHOSEN_BY_A_PROCESS = {
    XID + f"145, pid=7, name=Fatal XC0 i0 L, RLW_RXPIPE Nonfatal XC0 i0 Link 13 {WORDS}": FINE,
    XID + "31, pid=7, name=): 79, Fatal, Ch 00000008": FINE,
    XID + "13, pid=7, name=fallen off the bus, Graphics Exception": FINE,
    "traps: NVRM: Xid (PCI:~): 79, [7] general protection fault": FINE,
    'audit: type=1400 comm="NVRM: GPU @: GPU has fallen off the bus."': FINE,
}
PCIE = {
    FATAL_AER: out("pcie_fatal"),
    "pcieport 0000:00:02.0: AER: Multiple Uncorrected (Fatal) error received: @": out("pcie_fatal"),
    BUS_ERROR % "Uncorrectable (Fatal)": out("pcie_fatal"),
    "nvidia @: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible": out(
        "pcie_fatal"
    ),
    BUS_ERROR % "Correctable": FINE,
    (BUS_ERROR % "Uncorrectable (Non-Fatal)", "nvidia @: AER: device recovery failed"): FINE,
    # The log has wrapped past the error, or a network card's fatal one has come between.
    "nvidia @: AER: device recovery failed": FINE,
    (
        BUS_ERROR % "Uncorrectable (Non-Fatal)",
        FATAL_AER.replace("@", "0000:07:00.0"),
        "nvidia @: AER: device recovery failed",
    ): FINE,
    (FIRMWARE % "fatal", "{1}[Hardware Error]:   device_id: @"): out("pcie_fatal"),
    (FIRMWARE % "fatal", "nvidia @: AER: device recovery failed"): out("pcie_fatal"),
    (
        FATAL_AER.replace("0000:00:02.0", "@").replace("from @", "from 0000:07:00.0"),
        "pcieport 0000:06:00.0: AER: device recovery successful",
        "nvidia @: AER: device recovery failed",
    ): FINE,
    (FIRMWARE % "recoverable", "{1}[Hardware Error]:   device_id: @"): FINE,
    (
        FIRMWARE % "fatal",
        "{1}[Hardware Error]:   device_id: 0000:07:00.0",
        "nvidia @: AER: device recovery failed",
    ): FINE,
    (FATAL_AER, "nvidia @: AER: device recovery successful"): FINE,
    (
        FATAL_AER.replace("@", "0000:07:00.0"),
        "{1}[Hardware Error]: event severity: recoverable",
        "pcieport 0000:00:09.0: DPC: containment event, status:0x1f01: unmasked uncorrectable",
        "nvidia @: AER: device recovery failed",
    ): FINE,
    "{3}[Hardware Error]: event severity: corrected": FINE,
    "mlx5_core @: Detected insufficient power on the PCIe slot (27W).": FINE,
    "mlx5_core @: mlx5_cmd_out_err:838:(pid 7): ACCESS_REG(0x805) op_mod(0x1) failed": FINE,
}
AMDGPU = {
    AMD + "ring gfx_0.0.0 timeout, signaled seq=10, emitted seq=12": FINE,
    AMD + "ring gfx_0.0.0 timeout, but soft recovered": FINE,
    (
        AMD + "GPU reset begin!",
        AMD + "GPU reset succeeded, trying to resume",
        "[drm] VRAM is lost due to GPU reset!",
        AMD + "GPU reset(2) succeeded!",
    ): FINE,
    (AMD + "GPU reset(2) failed", AMD + "GPU reset succeeded, trying to resume"): out(
        "reset_failed"
    ),
    (AMD + "GPU reset(2) failed", AMD + "GPU reset(3) succeeded!"): FINE,
    AMD + "GPU reset end with ret = -62": out("reset_failed"),
    AMD + "ASIC reset failed with error, -62 for drm dev, @": out("reset_failed"),
    AMD + "GPU Recovery Failed: -62": out("reset_failed"),
    AMD + "device lost from bus!": out("fell_off_bus"),
    "amdgpu @: {1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!": out(
        "fatal_error"
    ),
    AMD + "3 uncorrectable hardware errors detected in gfx block": degraded("ras_uncorrected"),
    (
        AMD + "socket: 0, die: 0, 1 new uncorrectable hardware errors detected in umc block",
        AMD + "socket: 0, die: 0, 1 uncorrectable hardware errors detected in total in umc block",
    ): degraded("ecc_uncorrected"),
    AMD + "2 correctable hardware errors detected in umc block": FINE,
    AMD + "Saved bad pages 130 reaches threshold value 128": out("bad_page_limit"),
    OVER_LIMIT + ", GPU will not be initialized. Replace this GPU": out("bad_page_limit"),
    (OVER_LIMIT, AMD + "GPU will be initialized due to bad_page_threshold = -1."): degraded(
        "bad_pages_tolerated"
    ),
    AMD + "RAS records:120 exceeds 90% of threshold:128": FINE,
    AMD + "[gfxhub0] retry page fault (src_id:0 ring:0 vmid:3 pasid:32770)": FINE,
    AMD + "[gfxhub0] no-retry page fault (src_id:0 ring:0 vmid:3 pasid:32770)": FINE,
    AMD + " in process GPU reset(2) failed pid 7 thread python3 pid 7)": FINE,
}
INTEL = {
    r"xe @: [drm] *ERROR* CRITICAL: Xe has declared device @ as wedged.\x0aIOCTLs": out("wedged"),
    "i915 @: [drm] *ERROR* GT0: Failed to reset chip": out("wedged"),
    "i915 @: [drm] *ERROR* GT0: Failed to initialize GPU, declaring it wedged!": out(
        "probe_failed"
    ),
    (
        "i915 @: [drm] *ERROR* GT0: Failed to reset chip",
        "[drm] Initialized i915 1.6.0 for @ on minor 1",
    ): FINE,
    "i915 @: [drm] GPU HANG: ecode 12:1:85dffffb, in python3 [77]": FINE,
    "i915 @: [drm] python3[77] context reset due to GPU hang": FINE,
    "xe @: [drm] GT0: Timedout job: seqno=7, lrc_seqno=7, guc_id=2, flags=0x0": FINE,
    "xe @: [drm] GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2": FINE,
}
GAUDI = {
    (
        "habanalabs @: Device heartbeat failed! PCI link is healthy",
        "habanalabs @: Going to reset device",
        "habanalabs @: Successfully finished resetting the @ device",
    ): FINE,
    "habanalabs @: @ Failed to reset! Device is NOT usable": out("reset_failed"),
    "accel accel0: @ Consecutive fatal errors, stopping hard reset": out("reset_failed"),
}


def said(lines, address):
    lines = [lines] if isinstance(lines, str) else lines
    return [line.replace("@", address).replace("~", address[:-2]) for line in lines]


def following(serve, host, **settings):
    host.log("Linux version 6.12.0")
    daemon = serve(**settings)
    daemon.until(lambda view: view.data["kernel_log"]["state"] == "ok")
    daemon.settled()
    return daemon


@pytest.mark.parametrize(
    ("probe", "table"),
    [
        ("nvidia", NVIDIA | CHOSEN_BY_A_PROCESS | PCIE),
        ("amd", AMDGPU),
        ("intel", INTEL),
        ("intel-gaudi", GAUDI),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_line_has_its_effect_on_its_own_card(host, serve, probe, table):
    *addresses, last = vendors.FIXTURES[probe].install(host, len(table) + 1)
    daemon = following(serve, host, interval="1m", max_age="5m", deadline="20s")

    for lines, address in zip(table, addresses, strict=True):
        host.log(*said(lines, address))
    host.log(*said(FATAL_AER, last))
    view = daemon.until(lambda view: view.codes(last))

    seen = [(view[address]["health"], view.codes(address)) for address in addresses]
    assert dict(zip(table, seen, strict=True)) == table
    assert view.data["health"] == "healthy"


def test_a_gpu_in_another_pci_domain_is_not_taken_for_its_namesake(host, serve):
    near, far = (host.add_nvidia(address=f"{domain}:01:00.0")[0] for domain in ("0000", "0018"))
    daemon = following(serve, host)

    host.log(f"NVRM: Xid (PCI:0018:01:00): 149, NETIR Fatal XC0 i0 Link 08 {WORDS}")

    assert daemon.until(lambda view: view.codes(far)).offered == {near.id}


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os "
        "reboot to recover.",
        "nvidia-uvm: uvm_global.c:425 set_fatal[pid:77] Encountered a global fatal error: Unknown",
    ],
)
def test_uvms_fatal_error_withdraws_every_nvidia_gpu_and_no_other(host, serve, line):
    gpus, (other,) = host.add_nvidia(2), host.add_metax()
    daemon = following(serve, host)

    host.log(line)
    host.log(*said(ACTION + "0x0 (None) to 0x3 (Drain P2P)", gpus[0].id))

    view = daemon.until(lambda view: "recovery_advised" in view.codes(gpus[0]))
    assert [view.codes(gpu)[0] for gpu in gpus] == ["reboot_required"] * 2
    assert view.offered == {other.id}


def test_a_fatal_sxid_degrades_the_node_and_withdraws_nothing(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = following(serve, host)
    switch = "nvidia-nvswitch1: SXid (PCI:0000:d4:00.0): "

    host.log(
        switch + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)",
        switch + "20034, Severity 1 Engine instance 48 Sub-engine instance 00",
        switch + "20034, Data {0x10000000, 0x10000000, 0x00000000}",
        *said(XID + "13, Graphics Exception", gpu.id),
    )
    assert daemon.until(lambda view: view[gpu]["event_counts"]).data["reasons"] == []
    host.log(fatal := switch + "20034, Fatal, Link 48 LTSSM Fault Up", fatal.replace("d4", "d5"))

    view = daemon.until(lambda view: view.data["health"] == "degraded")
    (reason,) = view.data["reasons"]
    assert (reason["code"], fatal in reason["message"]) == ("nvswitch_fatal", True)
    assert view.gpus == (1, 1)


def test_metax_errors_are_shown_and_counted_and_block_only_by_policy(host, serve):
    shown, blocked = (host.add_metax(address=f"0000:{bus}:00.0")[0] for bus in ("5e", "5f"))
    daemon = following(serve, host, interval="1s", policy__eid_2202="unhealthy")

    host.log(
        "METAX.B5E00.SMI.ERROR no answer",
        "METAX.B5E00.D0.V0.SMI.ALERT no answer",
        "MXCD.B5E00.D0.IOCTL.ERROR EID (0000:5e:00.0): 0x2101, queue fault",
        "MXCD.B5F00.D0.IOCTL.ERROR EID (0000:5f:00.0): 0x2202, queue fault",
    )

    view = daemon.until(lambda view: view.offered == {shown.id})
    assert view[shown]["event_counts"] == {"driver_error": 2, "eid_2101": 1}
    assert (view[shown]["health"], view.codes(blocked)) == ("healthy", ["eid_2202"])
    assert "METAX.B5E00.SMI.ERROR no answer" in view[shown]["reasons"][0]["message"]


def test_a_bridges_fatal_error_costs_only_the_cards_below_it(host, serve):
    root, left, right = "0000:00:02.0", "0000:02:00.0", "0000:02:01.0"
    host.bridges = {"0000:18:00.0": [root, left], "0000:19:00.0": [root, right]}
    below, beside, elsewhere = host.add_nvidia(3)
    daemon = following(serve, host)

    # The root port only passes on the error of a network card.
    host.log(*said(FATAL_AER, "0000:07:00.0"))
    host.log(
        f"pcieport {left}: DPC: containment event, status:0x1f01: unmasked uncorrectable error"
    )
    assert daemon.until(lambda view: view.codes(below)).offered == {beside.id, elsewhere.id}

    host.log(f"pcieport {root}: AER: device recovery failed")
    assert daemon.until(lambda view: view.codes(beside)).offered == {elsewhere.id}


def test_a_root_port_keeps_a_mild_error_apart_from_a_network_cards_fatal_one(host, serve):
    root = "0000:00:02.0"
    host.bridges = {"0000:18:00.0": [root]}
    gpu, other = host.add_nvidia(2)
    daemon = following(serve, host)

    host.log(
        *said(FATAL_AER.replace("Fatal", "Non-Fatal"), gpu.id),
        *said(FATAL_AER, "0000:07:00.0"),
        f"pcieport {root}: AER: device recovery failed",
        *said(FATAL_AER, other.id),
    )

    assert daemon.until(lambda view: view.codes(other)).offered == {gpu.id}
