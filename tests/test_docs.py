"""The manual against the code."""

import re

import pytest

from tools.processes import ROOT

SCHEMA = [f"protos/regatta/v1/{name}.proto" for name in ("job", "model", "data", "personalized")]


def read(*patterns):
    return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


@pytest.mark.parametrize(
    ("page", "sources", "pattern"),
    [
        ("jobs data finetuning text flower huggingface", SCHEMA, r"(\w+) = \d+;"),
        (
            "privacy",
            ["protos/regatta/v1/privacy.proto"],
            r"(?:optional \w+|repeated string) (\w+) =",
        ),
        (
            "operations",
            [
                "*/main.cc",
                "common/rpc/*.cc",
                "common/base/*.cc",
                "common/security/*.cc",
                "worker/daemon/*.cc",
            ],
            r'AddSetting\("--([\w-]+)"',
        ),
        (
            "launch",
            [
                "worker/launch/*.cc",
                "worker/daemon/training_flags.cc",
            ],
            r'AddSetting\("--([\w-]+)"',
        ),
        (
            "monitoring",
            ["co*/**/*.cc", "lighthouse/*.cc", "worker/**/*.cc"],
            r'Add\(\s*"(regatta_\w+)"',
        ),
    ],
)
def test_a_page_names_every_field_flag_or_metric(page, sources, pattern):
    names = set(re.findall(pattern, read(*sources)))
    assert len(names) > 10
    quoted = " ".join(re.findall(r"`([^`\n]+)`", read(*(f"docs/{p}.md" for p in page.split()))))
    assert {name for name in names if not re.search(rf"\b{name}\b", quoted)} == set()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            assert not anchor or anchor in anchors_of(target), f"{page}: {path}#{anchor}"
