import dataclasses
import re
import runpy

from helpers import ROOT

from emacli.base import limits
from emacli.report import schema


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def test_the_cli_reference_is_current():
    assert page("cli.md") == runpy.run_path(ROOT / "docs" / "generate_cli.py")["reference"]()


def test_every_field_of_the_schema_is_documented():
    records = [value for value in vars(schema).values() if dataclasses.is_dataclass(value)]
    fields = {field.name for record in records for field in dataclasses.fields(record)}
    assert fields <= set(re.findall(r"`(\w+)`", page("reports.md")))


def test_every_limit_is_documented():
    assert all(f"{value:,}" in page("limits.md") for name, value in vars(limits).items() if name.isupper())


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[)#]", path.read_text("utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
