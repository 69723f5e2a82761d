"""The manual's links lead somewhere, and its commands are ones that the program takes."""

import re
import shlex
from pathlib import Path

import pytest

from contour_rl.cluster.config import SftRun, TrainRun
from contour_rl.scripts.configs import load_config
from contour_rl.scripts.parser import parse

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_command_parses_and_its_settings_are_valid():
    lines = [line for page in PAGES for line in re.findall(r"^    (?:uv run )?contour-rl (.*)", page.read_text(), re.M)]
    commands = [shlex.split(line, comments=True) for line in lines if not line.startswith("submit")]
    assert len(commands) > 30
    for words in commands:
        given = parse(words)
        if words[0] in ("sft", "train") and not given["config"].endswith(".yaml"):
            load_config(SftRun if words[0] == "sft" else TrainRun, given["config"], given["overrides"])
