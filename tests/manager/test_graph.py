import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kvflow
from kvflow.cli.main import main
from kvflow.lifecycle import TABLE

EDGES = {(s, edge.event, edge.destination, edge.failure) for edge in TABLE for s in edge.sources}


def drawn(capsys, *flags):
    assert main(["graph", *flags]) == 0
    return capsys.readouterr().out


def svg_texts(svg):
    return [one.text for one in ElementTree.fromstring(svg).findall(".//{*}text") if one.text]


def test_the_readme_shows_the_current_graph(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    assert f"```mermaid\n{drawn(capsys)}```" in readme, "paste `kvflow graph` into README.md"


def test_mermaid_has_exactly_the_edges_of_the_table(capsys):
    arrows = re.findall(r'(\w+) (-\.?->)\|"(.*)<br>.*"\| (\w+)', drawn(capsys))
    assert {
        (source, event, destination, line == "-.->")
        for source, line, events, destination in arrows
        for event in events.split(", ")
    } == EDGES


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_reads_exactly_the_edges_of_the_table(capsys):
    text = drawn(capsys, "--format", "dot")
    plain = subprocess.check_output(["dot", "-Tplain"], input=text, text=True)
    arrows = re.findall(r'edge (\w+) (\w+) .*"(.*)\\n.*" \S+ \S+ (\w+)', plain)
    assert {
        (source, event, destination, style == "dashed")
        for source, destination, events, style in arrows
        for event in events.split(", ")
    } == EDGES


def test_svg_needs_no_graphviz(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    texts = svg_texts(drawn(capsys, "--format", "svg"))
    assert set(kvflow.State) <= set(texts)
    for edge in TABLE:
        assert sum(edge.event in text.split(", ") for text in texts) >= len(edge.sources)
        assert any(f"{edge.handler}()" in text for text in texts)


async def test_a_live_graph_counts_requests_and_traffic():
    model = kvflow.ModelSpec("tiny", [kvflow.Attention(1, 8, dtype="float16")])
    async with kvflow.KVCacheManager(kvflow.Config(model, device="meta")) as manager:
        with pytest.raises(ZeroDivisionError):
            async with manager.request([1, 2, 3]):
                raise ZeroDivisionError
        async with manager.request([4, 5]), manager.request([6, 7]):
            graph = manager.graph()
    expected = ["2 now", "1 so far", "resume (3)", "fail (1), cancel (0)", "drained (1)"]
    assert set(expected) <= set(svg_texts(graph._repr_svg_()))
    assert 'prefill(["prefill<br>2 now"])' in str(graph)
    assert r'prefill -> draining [label="fail (1), cancel (0)\nwithdraw()"' in graph.dot()


def test_the_docs_show_the_current_graph(capsys):
    image = Path(__file__).parents[2] / "docs" / "images" / "states.svg"
    assert image.read_text() == drawn(capsys, "--format", "svg"), "run `kvflow graph --format svg`"
