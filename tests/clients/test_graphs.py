"""The dashboard's drawing of graphs, in Chromium."""

import re
import sys
from pathlib import Path

from conftest import ROOT, TIDINGS
from playwright.sync_api import expect
from test_dashboard import MARKUP, part, photograph

EXAMPLE = ROOT / "examples/graph"
# This sink has an operator's name, markup as its topic, and an edge that crosses a column of nodes.
EXTRA_SINK = f"""
[sink.energy]
in = ["energy", "days"]
topic = "{MARKUP}"
"""
OVERLAPS = """boxes => {
    const all = boxes.map(box => box.getBoundingClientRect());
    return all.flatMap((a, n) => all.slice(0, n).filter(
        b => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)).length;
}"""


def test_it_draws_a_graph_live_with_names_as_text_until_a_sign_out(cluster, page):
    cluster.dev(1)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(cluster.run("dashboard").strip())
    expect(page.get_by_role("status")).to_have_text("Healthy: 1 of 1 nodes up")
    expect(page.locator("#graph-card")).to_be_hidden()

    cluster.environment["PATH"] = str(Path(sys.executable).parent)
    agent = [TIDINGS, "agent", "--operators", EXAMPLE / "operators", "--cpus", "1", "--name"]
    agents = [cluster.start([*agent, name], "is ready")[0] for name in ["east", "west"]]
    graph, quakes = cluster.home / "quakes.toml", ROOT / "data/quakes.jsonl"
    graph.write_text((EXAMPLE / "quakes.toml").read_text() + EXTRA_SINK)
    cluster.run("graph", "apply", graph)
    cluster.start([TIDINGS, "pub", "quakes/a", "--lines", "--file", quakes, "--rate", "25"], "")

    card, nodes = part(page, "Graphs"), page.locator("#graphs .node")
    expect(card.get_by_role("heading", level=3)).to_have_text("quakes running")
    expect(nodes).to_have_count(7)
    expect(page.locator("#graphs .edge")).to_have_count(7)
    expect(page.locator("#graphs .edge").first).to_have_text(re.compile(r"^2[\d.]+/slag .*s$"))
    energy = nodes.filter(has_text="joules, 2 replicas")
    expect(energy).to_contain_text(re.compile(r"cost [\d.]+ ms\s*selectivity 1.00"))
    expect(energy).to_contain_text(re.compile(r"active: (east|west) \("))
    expect(energy).to_contain_text(re.compile(r"hot: (east|west) \("))
    expect(nodes.locator("text", has_text="onerror")).to_have_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    assert page.locator("#graphs rect, #graphs .edge text").evaluate_all(OVERLAPS) == 0
    photograph(page, "graph")

    page.set_viewport_size({"width": 360, "height": 740})
    page.locator(".drawing").evaluate("drawing => drawing.scrollTo(100, 0)")
    for process in agents:
        process.kill()
    expect(card).to_contain_text("no agent is running")
    expect(page.locator("#graphs .node.bad")).to_have_count(3)
    assert page.locator(".drawing").evaluate("drawing => drawing.scrollLeft") == 100
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#graphs")).to_be_empty()
    assert errors == []
