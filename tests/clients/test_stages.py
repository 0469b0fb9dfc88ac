"""The Python example of two stages, and how operators see it."""

import json
import subprocess
import sys

import pytest
from conftest import ROOT, TIDINGS, wait_for
from playwright.sync_api import expect
from test_prometheus import scrape, total


def test_the_example_sums_the_energy_of_each_network(cluster, page):
    nodes, feed = cluster.dev(3), (ROOT / "data/quakes.jsonl").read_text()
    for name, flags in [
        ("energy", "--in quakes/#"),
        ("totals", "--in energy --protocol json --checkpoint-every 200ms"),
    ]:
        program = [sys.executable, ROOT / f"examples/python/{name}.py"]
        cluster.start(
            [TIDINGS, "run", name, "--out", name, *flags.split(), "--", *program], "fencing number"
        )
    cluster.run("pub", "quakes/{net}", "--lines", feed=feed)
    quakes = [one for one in map(json.loads, feed.splitlines()) if one["type"] == "earthquake"]
    outputs = cluster.run("sub", "totals", "--since", "start", "--count", str(len(quakes)))
    last = {one["net"]: one["joules"] for one in map(json.loads, outputs.splitlines())}
    assert last == pytest.approx(
        {
            net: sum(10 ** (1.5 * one["mag"] + 4.8) for one in quakes if one["net"] == net)
            for net in {one["net"] for one in quakes}
        }
    )

    wait_for("the metrics", lambda: total(nodes, "stage_workers") == 2)
    for node in nodes:
        subprocess.run(["promtool", "check", "metrics"], input=scrape(node), text=True, check=True)
    page.goto(cluster.run("dashboard").strip())
    expect(page.locator("#stages tbody tr")).to_contain_text(["energy", "totals"])
