"""The metrics and alert rules, checked with promtool."""

import json
import re
import subprocess
from urllib.request import urlopen

import pytest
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
    for kinds in re.findall(r'kind=~?"(.+?)"', RULES.read_text()):
        assert all(f'tidings_condition{{kind="{kind}"}}' in text for kind in kinds.split("|"))
    wait_for("the condition", lambda: total(nodes[:2], 'condition{kind="redundancy-lost"') == 2)


def test_a_restart_and_an_operators_commands_count_as_no_work(cluster):
    nodes = cluster.dev(1)
    cluster.run("pub", "t", "--lines", feed="1\n2\n3\n")
    cluster.run("sub", "t", "--durable", "d", "--until", "now")
    cluster.kill(nodes[0])
    cluster.restart(nodes[0])
    for command in [
        "topics",
        "subscriptions list",
        "explain --topic t --since 1h --subscription d",
    ]:
        cluster.run(*command.split())
    for series in ["stored_samples", "published_bytes", "delivered_samples", "delivered_bytes"]:
        assert total(nodes, f"{series}_total") == 0, series
    assert total(nodes, "publish_latency_seconds_count") == 0


def steps(well, ill):
    """A series, one value a minute: `well` for 10 minutes, `ill` for 80, then `well` again."""
    return f"{well}x9 {ill}x79 {well}x109"


def gauge(series, well, ill):
    return {series: steps(well, ill)}


def condition(kind):
    return gauge(f'tidings_condition{{kind="{kind}"}}', 0, 1)


def counter(series, each_minute):
    return {series: f"0x9 0+{each_minute}x79 {79 * each_minute}x109"}


# For each alert, the series that make it fire. A series with no instance label is from n1.
FAULTS = {
    "TidingsNotScraped": gauge("up{}", 1, 0) | gauge('up{instance="n2"}', 1, 1),
    "TidingsAllNodesDown": gauge("up{}", 1, 0) | gauge('up{instance="n2"}', 1, 0),
    "TidingsMajorityLost": condition("majority-lost"),
    "TidingsRedundancyLost": condition("redundancy-lost"),
    "TidingsReplicaLags": condition("replica-lagging"),
    "TidingsClockSkew": condition("clock-skew"),
    "TidingsMemoryShort": condition("memory-short"),
    "TidingsNodeDown": gauge('tidings_peer_up{peer="n3"}', 1, 0),
    "TidingsLinkDown": gauge('tidings_peer_up{peer="n3"}', 1, 0)
    | gauge('tidings_peer_up{instance="n2",peer="n3"}', 1, 1),
    "TidingsLaneHasNoLeader": gauge('tidings_lane_is_leader{lane="0"}', 1, 0),
    "TidingsCoordinatorHasNoLeader": gauge("tidings_coordinator_has_leader{}", 1, 0),
    "TidingsFrequentFailovers": counter('tidings_failovers_total{peer="n2"}', 1),
    "TidingsStorageFull": gauge("tidings_storage_full{}", 0, 1),
    "TidingsDiskFilling": {
        "tidings_storage_free_bytes{}": "3000x9 3000-10x79 2210x109",
        "tidings_storage_used_bytes{}": "100x9 100+10x79 890x109",
    },
    "TidingsLargeBacklog": {'tidings_largest_backlog_bytes{holder="a"}': "_x10 9000x79 stale"},
    "TidingsDeadLetters": counter("tidings_dead_letters_total{}", 1),
    "TidingsNearLimit": condition("near-limit"),
    "TidingsSchedulesOverdue": gauge('tidings_lane_schedule_overdue_seconds{lane="0"}', 0, 60),
    "TidingsSchedulesDenied": counter("tidings_denied_schedules_total{}", 1),
    "TidingsHistoryLost": counter('tidings_gaps_total{reason="evicted"}', 1),
    "TidingsDroppingSamples": counter('tidings_dropped_samples_total{reason="queue-full"}', 1),
    "TidingsSubscriberLags": gauge('tidings_subscriber_lag_seconds{kind="named"}', 0, 700),
    "TidingsStageHasNoCopy": gauge('tidings_stage_active{stage="s"}', 1, 0),
    "TidingsSlowPublishing": {
        'tidings_publish_latency_seconds_bucket{le="1"}': "0+60x9 540x79 600+60x109",
        'tidings_publish_latency_seconds_bucket{le="4"}': "0+60x199",
        'tidings_publish_latency_seconds_bucket{le="+Inf"}': "0+60x199",
    },
    "TidingsCertificateExpiring": gauge("tidings_certificate_remaining_seconds{}", 10**7, 3600),
    "TidingsFailedSignIns": counter("tidings_failed_sign_ins_total{}", 100),
}


@pytest.mark.parametrize("alert", re.findall(r"alert: (\w+)", RULES.read_text()))
def test_the_alert_fires_and_clears(alert, tmp_path):
    def labelled(series):
        instance = "" if "instance=" in series else 'instance="n1",'
        return series.replace("{", '{job="tidings",' + instance)

    firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
    test = {
        "interval": "1m",
        "input_series": [
            {"series": labelled(series), "values": values}
            for series, values in FAULTS[alert].items()
        ],
        "promql_expr_test": [
            {"expr": firing, "eval_time": time, "exp_samples": [{"labels": "{}", "value": count}]}
            for time, count in [("9m", 0), ("88m", 1), ("190m", 0)]
        ],
    }
    file = tmp_path / "test.json"
    file.write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)
