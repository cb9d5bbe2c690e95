import re
from pathlib import Path

import pytest

from torchvfa.catalog import shipped_configs

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "scripts/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).with_suffix("").as_posix())
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors of a page's headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link) for page in MANUAL for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))]
    assert len(links) > 100
    broken = []
    for page, file, anchor in links:
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert not broken


def test_the_table_of_papers_names_every_config_of_theirs_and_real_scripts():
    table = prose(ROOT / "docs/choosing.md").partition("## By paper")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| [")]
    configs = {name for row in rows for name in re.findall(r"`(\w+)`", row[4])}
    assert configs == {name for name in shipped_configs() if not name.startswith("adaptive_")}
    for script, *sections in (command.split() for row in rows for command in re.findall(r"`([^`]+)`", row[5])):
        source = (ROOT / f"scripts/experiments/{script}.py").read_text(encoding="utf-8")
        assert script == "truth_table" or all(re.search(rf'def {name}\(|"{name}":', source) for name in sections)
