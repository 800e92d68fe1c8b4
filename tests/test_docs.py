"""The Python samples of each page run, in order, as one script."""

import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

from docs import write_api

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


def test_the_api_reference_is_current():
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page(), "Run python docs/write_api.py"
