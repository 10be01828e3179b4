"""Includes point one way."""

import re
from collections import defaultdict
from graphlib import TopologicalSorter

from tools.processes import ROOT

MAY_USE = {
    "common": {"common"},
    "lighthouse": {"common", "lighthouse"},
    "storage": {"common", "storage"},
    "coordinator": {"common", "lighthouse", "storage", "coordinator"},
    "engine": {"common", "storage", "engine"},
    "worker": {"common", "engine", "storage", "worker"},
}


def uses():
    """The folders that each folder includes from."""
    graph = defaultdict(set)
    for part in MAY_USE:
        for source in [*(ROOT / part).rglob("*.cc"), *(ROOT / part).rglob("*.h")]:
            folder = str(source.parent.relative_to(ROOT))
            included = re.findall(r'#include "([\w/]+)/\w+\.h"', source.read_text())
            graph[folder] |= {f for f in included if f.split("/")[0] in MAY_USE} - {folder}
    return graph


def test_no_folders_include_one_another():
    order = list(TopologicalSorter(uses()).static_order())
    assert order[0] == "common/base"


def test_a_program_includes_only_what_lies_below_it():
    for folder, used in uses().items():
        assert {name.split("/")[0] for name in used} <= MAY_USE[folder.split("/")[0]], folder
