"""The node's own faults: what its ports, its site checks and its other sources have found."""

from collections.abc import Mapping

from nodetally.api import CheckResult, CheckState
from nodetally.facts.faults import EVENT, LATCH, NODE, Fault, Findings
from nodetally.merge.faults import Faults
from nodetally.merge.inputs import Inputs
from nodetally.rules.reasons import Cause

# A check must fail twice, because one failure may be a fluke and an unhealthy node is drained.
_FAILURES_IN_A_ROW = 2


def node_causes(
    faults: Faults, judged: Mapping[str, Findings | None], inputs: Inputs
) -> list[Cause]:
    """A source's faults stand until it looks again, or is itself taken away.

    `judged` has the findings that the merge itself has made, such as those of the ports.
    """
    removed = {fault.source for fault in faults.of(NODE)} - {LATCH, EVENT, *inputs.findings}
    by_source = {
        **dict.fromkeys(removed, Findings()),
        **inputs.findings,
        **{name: _of_check(run, faults.of(NODE, name)) for name, run in inputs.checks.items()},
        **judged,
    }
    for source, findings in by_source.items():
        if findings is not None:
            faults.review(NODE, source, findings)
    own = sorted(faults.of(NODE), key=lambda fault: fault.source == LATCH)
    return [faults.cause(fault)._replace(subject=fault.part or None) for fault in own]


def _of_check(run: CheckResult, standing: list[Fault]) -> Findings | None:
    def found(code: str) -> tuple[Fault]:
        return (Fault(code, f"{run.name}: {run.message}" if run.message else run.name, run.name),)

    if run.state is CheckState.PENDING:
        return None
    if run.state is CheckState.UNKNOWN:
        return Findings(found("check_unknown"), frozenset((f.code, f.part) for f in standing))
    was_critical = any(fault.code == "check_critical" for fault in standing)
    if run.state is CheckState.CRITICAL and (was_critical or run.streak >= _FAILURES_IN_A_ROW):
        return Findings(found("check_critical"))
    return Findings(() if run.state is CheckState.OK else found("check_warning"))
