"""What the manual links to or names exists."""

import functools
import re

import pytest

from tests.docs.pages import PAGES, ROOT, each_page, moeconf


@functools.cache
def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


@functools.cache
def anchors(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link into the repository, as its file and its anchor."""
    for target in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.fixture(scope="module")
def rule_codes():
    return {line.split()[0] for line in moeconf(["rule"])[1].splitlines()}


@each_page()
def test_links_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert {page.resolve() for page in pages} <= {path for path, _ in links(readme)}


@each_page(but={"extending.md"})  # which invents a rule to show how one is added
def test_cited_rules_exist(page, rule_codes):
    cited = set()
    for topic, *numbers in re.findall(
        r"\b([A-Z]{3})(\d{3})(?:-(\d{3}))?\b", page.read_text("utf-8")
    ):
        cited |= {topic + number for number in numbers if number}
    assert cited <= rule_codes


@each_page()
def test_named_tests_and_scripts_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?:pytest|python) ((?:tests|benchmarks|scripts)/[\w/.]*\w)", text)
    modules = re.findall(r"-m ((?:benchmarks|scripts)\.\w+)", text)
    for module in modules:
        path = module.replace(".", "/")
        paths.append(f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py")
    assert [path for path in paths if not (ROOT / path).exists()] == []
