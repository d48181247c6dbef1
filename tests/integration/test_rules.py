"""Each alert under `promtool test rules`: a case that fires, and cases that must not."""

import json
import re

import pytest

from nodetally.rules.xids import FATAL_XIDS
from rig.programs import REPOSITORY, output, program

RULES = REPOSITORY / "config/rules.yml"
HEALTHY = {"device_in_capacity{}": 1, "device_allocatable{}": 1, "node_cordoned{}": 0, "up{}": 1}
CORDONED = {'device_reason{code="cordoned"}': 1, "node_cordoned{}": 1}
PAUSED = {'device_reason{code="paused"}': 1, 'probe_state{state="paused"}': 1}
IDLE = {
    "device_memory_used_bytes{}": 50,
    "device_memory_total_bytes{}": 80,
    "device_utilization_ratio{}": 0,
}
# The series that fire each alert, and a change to them that must quiet it.
CASES = {
    "DeviceUnhealthy": (
        {'device_health{health="missing"}': 1},
        {'device_health{health="missing"}': 0},
    ),
    "NodeUnhealthy": (
        {'node_health{health="unhealthy"}': 1},
        {'node_health{health="unhealthy"}': 0},
    ),
    "NodeDegraded": ({'node_health{health="degraded"}': 1}, {'node_health{health="degraded"}': 0}),
    "SiteCheckUnknown": (
        {'node_reason{code="check_unknown"}': 1},
        {'node_reason{code="check_unknown"}': "1+0x50 stale"},
    ),
    "FewerAllocatable": ({"device_allocatable{}": 0}, {'device_reason{code="masked"}': 1}),
    "ProbeFailing": ({"probe_up{}": 0}, PAUSED),
    "VerdictUnknown": (
        {'device_verdict{verdict="unknown"}': 1, "device_allocatable{}": 0},
        {'device_verdict{verdict="unknown"}': "0+0x66 1 1 1 1", "device_allocatable{}": 1},
    ),
    "DataStale": ({'probe_state{state="stale"}': 1}, {'probe_state{state="stale"}': "1 stale"}),
    "Down": ({"up{}": 0}, {"up{}": 1}),
    "FatalXid": (
        {'device_reason{code="xid_79"}': 1, 'device_health{health="unhealthy"}': 1},
        {
            'device_health{health="unhealthy"}': 0,
            'device_health{health="degraded"}': "0+0x50 1+0x40",
        },
    ),
    "RepeatFaults": (
        {'device_reason{code="repeat_faults"}': 1, "device_recent_faults{}": 3},
        {'device_reason{code="repeat_faults"}': "1 stale", "device_recent_faults{}": 2},
    ),
    "EccGrowth": (
        {"device_ecc_uncorrected_errors_total{}": "0+1x90"},
        {
            "device_ecc_uncorrected_errors_total{}": 3,
            "device_ecc_corrected_errors_total{}": "0+1x90",
        },
    ),
    "ThermalSlowdown": ({'device_reason{code="thermal_slowdown"}': 1}, {"device_in_capacity{}": 0}),
    "DeviceDegraded": (
        {'device_health{health="degraded"}': 1},
        {'device_health{health="degraded"}': "0+0x50 1+0x40"},
    ),
    "MemoryHeldWhileIdle": (IDLE, {"device_utilization_ratio{}": 0.5}),
}


def case(series, firing, among=".*"):
    def full(name):
        prefix = "" if name.startswith("up") else "nodetally_"
        return prefix + name.replace("{", '{job="nodetally",instance="a",')

    inputs = [
        {"series": full(name), "values": values if isinstance(values, str) else f"{values}+0x90"}
        for name, values in (HEALTHY | series).items()
    ]
    check = {
        "expr": f'count(ALERTS{{alertstate="firing",alertname=~"{among}"}}) or vector(0)',
        "eval_time": "70m",
        "exp_samples": [{"labels": "{}", "value": firing}],
    }
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def promtool(folder, *cases):
    (file := folder / "cases.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": cases})
    )
    assert "SUCCESS" in output(program("promtool"), "test", "rules", file)


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_when_it_should_and_a_cordon_pages_nobody(tmp_path, name):
    fault, cure = CASES[name]

    promtool(
        tmp_path,
        case(fault, 1, f"Nodetally{name}"),
        case(fault | cure, 0),
        case(fault | CORDONED, 0),
    )


def test_a_pause_pages_nobody(tmp_path):
    promtool(tmp_path, case(PAUSED | {"probe_up{}": 0, "device_allocatable{}": 0}, 0))


def test_our_own_trouble_raises_one_alert_and_does_not_blame_the_driver(tmp_path):
    no_worker = {
        "probe_up{}": 0,
        "device_allocatable{}": 0,
        'device_verdict{verdict="unknown"}': 1,
        'node_verdict{verdict="unknown"}': 1,
        'node_verdict{verdict="faulty"}': 0,
    }

    promtool(tmp_path, case(no_worker, 1), case(no_worker, 1, "NodetallyVerdictUnknown"))


OUT = "1+0x59 0+0x30"


def fleet(firing, *nodes, healthy):
    """Each node has one device."""
    cases = [case(node, firing, "NodetallyFleetOutage") for node in (*nodes, *[{}] * healthy)]
    inputs = [
        line | {"series": line["series"].replace('"a"', f'"node{number}"')}
        for number, own in enumerate(cases)
        for line in own["input_series"]
    ]
    return cases[0] | {"input_series": inputs}


def test_a_fleet_outage_is_many_devices_at_once_and_not_on_purpose(tmp_path):
    failed, long_dead = {"device_allocatable{}": OUT}, {"device_allocatable{}": 0}
    gone = dict.fromkeys(HEALTHY, "1+0x59 stale") | {"node_cordoned{}": "0+0x59 stale"}
    stalled = failed | {'device_verdict{verdict="unknown"}': "0+0x59 1+0x30"}
    down = gone | {"up{}": OUT}

    promtool(
        tmp_path,
        fleet(1, failed, failed, down, healthy=12),
        fleet(0, failed, failed, down, healthy=13),
        fleet(0, failed, failed, healthy=0),
        *(
            fleet(0, *[node] * 3, healthy=1)
            for node in (
                long_dead,
                failed | CORDONED,
                failed | PAUSED,
                stalled,
                gone,
                down | CORDONED,
            )
        ),
    )


def test_gpu_hours_and_idle_jobs(tmp_path):
    def job(id, device, held, busy):
        labels = f'{{workload="{id}",device="{device}"}}'
        return [
            {"series": f"nodetally_workload_{name}_seconds_total{labels}", "values": values}
            for name, values in {"held": held, "busy": busy}.items()
        ]

    def gives(record, **values):
        samples = [{"labels": f'{{workload="{id}"}}', "value": v} for id, v in values.items()]
        expression = f"round(workload:nodetally_{record}, 0.1)"
        return {"expr": expression, "eval_time": "2h", "exp_samples": samples}

    inputs = [
        *job("busy", "a", "0+60x120", "0+54x120"),
        *job("half", "b", "0+60x120", "0+54x120"),
        *job("half", "c", "0+60x120", "0+0x120"),
        *job("loading", "d", "_x114 0+60x6", "_x114 0+0x6"),
    ]
    checks = [
        gives("gpu_hours:increase1d", busy=2, half=4, loading=0.1),
        gives("idle_gpus:rate5m", half=1),
    ]

    promtool(tmp_path, {"interval": "1m", "input_series": inputs, "promql_expr_test": checks})


def test_every_alert_has_a_case_and_a_runbook_entry_and_the_list_of_xids_is_the_policys():
    text, runbook = RULES.read_text(), (REPOSITORY / "docs/runbook.md").read_text()

    alerts = re.findall(r"alert: (Nodetally\w+)", text)

    assert alerts == [f"Nodetally{name}" for name in ("FleetOutage", *CASES)]
    assert re.findall(r"runbook_url: docs/runbook.md#(\w+)", text) == list(map(str.lower, alerts))
    assert sorted(re.findall(r"^## (Nodetally\w+)", runbook, re.MULTILINE)) == sorted(alerts)
    assert re.search(r"xid_\((.*?)\)", text)[1].split("|") == list(map(str, FATAL_XIDS))
