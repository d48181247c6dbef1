from pathlib import Path

from rig import surface

RELEASED = Path(__file__).parents[1] / "fixtures/released-names.txt"


def test_no_released_flag_setting_route_field_metric_or_reason_has_gone():
    lines = (line.partition(": ") for line in RELEASED.read_text().splitlines())

    released = {f"{owner} {name}" for owner, _, names in lines for name in names.split()}

    assert released
    assert released - set(surface.names()) == set()
