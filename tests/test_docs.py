"""The examples in the docstrings and in the README run as written."""

import doctest
import re
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import fastbatch
from fastbatch.pipeline import feed
from fastbatch.sources import source

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{m.__name__}.{name}": getattr(m, name)
    for m in (fastbatch, fastbatch.pyg, fastbatch.lightning)
    for name in m.__all__
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name, tmp_path):
    if name == "fastbatch.load":
        pytest.importorskip("safetensors")
    scope = {"fastbatch": fastbatch, "torch": torch, "Data": Data, "DataLoader": DataLoader}
    scope["path"] = tmp_path / "store.safetensors"
    item, runner = PUBLIC[name], doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(item, name, False, scope):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_the_readme_runs():
    readme = (ROOT / "README.md").read_text()
    blocks, scope = re.findall(r"```python\n(.*?)```", readme, re.DOTALL), {}
    for block in blocks:
        exec(block, scope)
    assert scope["batch"].num_graphs > 0


@pytest.mark.torchvision
def test_the_page_of_transforms_runs():
    pytest.importorskip("torchvision", reason="needs torchvision: make test-torchvision")
    page, scope = (ROOT / "docs" / "transforms.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, scope)
    assert (scope["x"].shape, scope["x"].dtype) == ((128, 3, 32, 32), torch.float32)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_page_of_tables_and_text_runs():
    page, scope = (ROOT / "docs" / "tables-and-text.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, scope)
    assert (scope["x"].shape, scope["x"].dtype) == ((1, 2), torch.float32)
    assert scope["batch"]["labels"].numel() <= 512


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}#{anchor}"


@pytest.mark.filterwarnings("error::UserWarning", "ignore:Sparse")
def test_the_page_of_graph_layouts_runs():
    page, scope = (ROOT / "docs" / "graph-layouts.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "import" in block or "Loader(molecules" in block:  # the others need those libraries
            exec(block, scope)
    assert scope["batch"]["node_mask"].shape == (64,)


def test_the_page_of_neighbours_runs():
    page = (ROOT / "docs" / "neighbours.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope := {})
    assert scope["batch"].edge_label.unique().tolist() == [0, 1]
    data = scope["data"].to(scope["x"].device)
    torch.testing.assert_close(scope["x"], scope["model"](data.x, data.edge_index))


def test_the_readmes_figures_are_those_of_the_performance_page():
    readme, page = ((ROOT / name).read_text() for name in ("README.md", "docs/performance.md"))

    def column(title, header):
        section = page.split(f"\n## {title}\n")[1].split("\n## ")[0]
        lines = re.findall(r"^\| (.*) \|$", section, re.MULTILINE)
        head, *rows = (line.split(" | ") for line in lines)
        return [float(re.match(r"[\d.]+", row[head.index(header)])[0]) for row in rows]

    def span(values):
        return f"{min(values):.0f} to {max(values):.0f}"

    stock, ours = (column("A training epoch", name) for name in ("Stock, ms", "fastbatch, ms"))
    two, five, mlp = gains = [f"{a / b:.1f}" for a, b in zip(stock, ours, strict=True)]
    *graphs, table = column("The loader alone", "Gain")
    images = column("Augmentation", "Gain")[0]
    registered = span(column("`register()`", "Gain"))
    expected = [f"{two} or {five}", mlp, span(graphs), f"{table:.0f}", f"{images:.0f}"]
    expected.append(span(column("Recipes for images", "Gain")[:3]))
    expected.append(" to ".join(map(str, sorted(column("Sampling neighbours", "Gain")))))
    assert re.findall(r"\| (\d[^|]*) \|$", readme, re.MULTILINE) == [*expected, registered]
    assert f"are {two}, {five} and {mlp} times faster" in page
    assert f"{min(gains)} to {max(gains)} times faster" in readme
    assert f"{span(column('Compact storage', 'Times smaller'))} times less memory" in readme


def example_of(heading):
    page = (ROOT / "docs" / "architecture.md").read_text()
    code, scope = re.search(rf"## {heading}.*?```python\n(.*?)```", page, re.DOTALL)[1], {}
    assert len(code.splitlines()) < 30
    exec(code, scope)
    return scope


def test_the_source_that_the_architecture_adds_works_in_a_loader(monkeypatch):
    monkeypatch.setattr(source, "_sources", list(source._sources))
    scope = example_of("Adding a source")
    assert scope["store"].collate([1, 0])["line"].padded.tolist() == [[99, 0], [97, 98]]
    loader = fastbatch.Loader(lines := scope["Lines"]("abc\nd\ne"), max_tokens=3)
    assert [batch.padded.tolist() for batch in loader] == [[[97, 98, 99]], [[100], [101]]]
    lines.text = "f"
    assert [batch.padded.tolist() for batch in loader] == [[[102]]]


def test_the_stage_that_the_architecture_adds_resumes_in_a_loader(monkeypatch):
    scope, fitted = example_of("Adding a stage"), feed.fitted
    batch = scope["engine"].collate(scope["indices"])
    assert 0.4 < batch.mean() < 0.6 and batch.std(1).max() == 0 and scope["store"][0].all()

    def with_stage(*arguments):
        fit = fitted(*arguments)
        return fit._replace(stages=(*fit.stages, scope["DropRows"]()))

    monkeypatch.setattr(feed, "fitted", with_stage)
    first, second = (fastbatch.Loader(scope["store"], 500, True, seed=seed) for seed in (0, 1))
    assert torch.equal(next(batches := iter(first)), batch)
    second.load_state_dict(first.state_dict())
    assert torch.equal(next(iter(second)), rest := next(batches)) and not torch.equal(rest, batch)


def test_the_files_that_the_developers_pages_name_exist():
    pages = "".join(
        (ROOT / "docs" / f"{n}.md").read_text() for n in ("architecture", "development")
    )
    files = [
        path.as_posix()
        for top in ("fastbatch", "kernels", "tests")
        for path in (ROOT / top).rglob("*.py")
    ]
    names = re.findall(r"`([\w/]+\.py)`", pages)
    assert names and [n for n in names if not any(f.endswith(f"/{n}") for f in files)] == []
