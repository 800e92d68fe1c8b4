"""The Python samples of each page run, in order, as one script."""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import bhmopt as bo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(code, page):
    matplotlib.use("Agg")
    names = {"__name__": "sample"}
    exec(compile(code, str(page), "exec"), names)
    pyplot.close("all")
    return names


def test_the_first_example_of_the_readme_decides():
    names = run(samples(PAGES[0])[0], PAGES[0])
    low, high = names["solution"].local_optima.sort_values("psi")[["v0", "psi"]].to_numpy()
    assert [*low, *high] == pytest.approx([57.2, 22.3, 73.2, 71.8], rel=0.02)


@pytest.mark.docs
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "bo" in run("\n".join(samples(page)), page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!http|#)([^)#\s]+)[^)]*\)", re.sub(r"`+[^`]*`+", "", page.read_text(encoding="utf-8"))
    )
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_every_public_name_has_an_api_entry():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs" / "api").glob("*.md"))
    assert set(re.findall(r"^\.\. auto\w+:: bhmopt\.(\w+)$", pages, re.MULTILINE)) == set(bo.__all__)
