"""promtool."""

import re
import subprocess
from urllib.request import urlopen

from conftest import ROOT, wait_for

RULES = ROOT / "deploy/alerts.yml"


def scrape(node):
    return urlopen(f"http://{node['http']}/metrics").read().decode()


def total(nodes, series):
    found = (re.findall(rf"^tidings_{series}\S* (\S+)$", scrape(node), re.M) for node in nodes)
    return sum(float(value) for values in found for value in values)


def test_promtool_accepts_the_metrics_and_they_count_what_happened(cluster):
    nodes = cluster.dev(3)
    cluster.run("pub", "private/topic", "--lines", feed="1\n2\n3\n")
    cluster.run("sub", "private/#", "--since", "start", "--until", "now")
    assert total(nodes, "stored_samples_total") == 3
    assert total(nodes, "delivered_samples_total") == 3
    assert total(nodes, "publish_latency_seconds_count") == 3
    cluster.kill(nodes[2])
    wait_for("the failover", lambda: total(nodes[:2], "lane_is_leader") == 6)
    wait_for("both to notice", lambda: total(nodes[:2], 'peer_up{peer="n3"') == 0)
    assert total(nodes[:2], 'failovers_total{peer="n3"') >= 2
    text = scrape(nodes[0])
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    assert "private" not in text
    used = set(re.findall(r"tidings_\w+", RULES.read_text()))
    assert used <= set(re.findall(r"tidings_\w+", text))


def test_promtool_accepts_the_rules():
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
