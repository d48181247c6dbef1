"""The tables in docs/ that come from the code. `make docs` rewrites them."""

import re

from nodetally import rules
from nodetally.outputs import dcgm, metrics
from nodetally.rules import Effect
from nodetally.rules.xids import FATAL_XIDS
from rig.programs import REPOSITORY

_EFFECTS = {
    Effect.IGNORE: "none",
    Effect.NOTE: "none",
    Effect.WITHHELD: "not offered",
    Effect.UNCOUNTED: "not in capacity",
}


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _metrics(rows):
    return _table(
        ["Metric", "Labels", "Meaning"],
        ([f"`{row.name}`", ", ".join(row.labels), row.help] for row in rows),
    )


def _reasons():
    return _table(
        ["Code", "Effect", "Meaning", "Remedy", "Clears"],
        (
            [
                f'<a id="{code}"></a>`{code}`' + " \\*" * rule.adjustable,
                _EFFECTS.get(rule.effect, rule.effect.name.lower()),
                rule.meaning,
                rule.remedy,
                rule.ends.words,
            ]
            for code, rule in rules.RULES.items()
        ),
    )


def _xids():
    return _table(["Xid", "Meaning"], ([str(n), text] for n, text in FATAL_XIDS.items()))


def _dcgm():
    return _table(["Metric", "Meaning"], ([f"`{row.name}`", row.help] for row in dcgm.ROWS))


TABLES = {
    "dcgm": _dcgm,
    "metrics": lambda: _metrics(metrics.ROWS),
    "reasons": _reasons,
    "xids": _xids,
}


def pages():
    """Each page with a generated table, and the text that it should have."""
    for page in sorted((REPOSITORY / "docs").glob("*.md")):
        text, count = re.subn(
            r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
            lambda found: found[1] + TABLES[found[2]]() + found[3],
            page.read_text(),
            flags=re.DOTALL,
        )
        if count:
            yield page, text


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text)
