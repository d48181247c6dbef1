import re

from nodetally.outputs import dcgm, metrics
from nodetally.settings import Settings
from nodetally_probes.vendors import all_vendors
from rig.programs import REPOSITORY
from rig.reference import pages

PAGES = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")]


def anchors(page):
    text = page.read_text()
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    slugs = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r'<a id="(.*?)">', text))


def test_generated_tables_are_current():
    generated = list(pages())

    assert generated
    assert [page.name for page, text in generated if page.read_text() != text] == [], (
        "run make docs"
    )


def test_every_setting_is_documented():
    text = (REPOSITORY / "docs/configuration.md").read_text()

    assert [name for name in Settings.model_fields if not re.search(rf"`\[?{name}\b", text)] == []


def test_links_lead_somewhere():
    links = [
        (page.parent / target if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]

    assert links
    assert [(f, a) for f, a in links if not f.exists() or (a and a not in anchors(f))] == []


def test_every_alert_links_to_a_remedy():
    links = re.findall(r"runbook_url: (\S+)#(\S+)", (REPOSITORY / "config/rules.yml").read_text())

    assert links
    assert [link for link in links if link[1] not in anchors(REPOSITORY / link[0])] == []


def test_every_probe_has_a_row_in_the_table_of_vendors():
    text = (REPOSITORY / "docs/vendors.md").read_text()

    assert [
        v.name for v in all_vendors().values() if f"| `{v.name}` | `{v.resource}` |" not in text
    ] == []


def test_every_metric_that_is_named_exists():
    files = [*PAGES, *(REPOSITORY / "config").glob("*.yml"), REPOSITORY / "config/dashboard.json"]
    metric = "nodetally_[a-z][a-z_]*[a-z]|DCGM_FI_(?:DEV|PROF)_[A-Z_]*[A-Z]"
    # A path, a module or a recording rule may hold such a name too.
    pattern = rf"(?<![\w:/.-])(?:{metric})\b(?![.:/*-]\w)"
    named = {name for file in files for name in re.findall(pattern, file.read_text())}

    assert "nodetally_probe_poll_duration_seconds" in named
    assert named - {row.name for row in (*metrics.ROWS, *dcgm.ROWS)} == set()
