"""The dashboard, in Chromium. Set SCREENSHOTS to a folder to save screenshots there."""

import json
import os
import re
import signal
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import ROOT, TIDINGS, wait_for
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def part(page, name):
    return page.get_by_role("region", name=name)


def sign_in(page, user, password):
    page.get_by_label("User", exact=True).fill(user)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Sign in").click()


def is_signed_out(page):
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    return page.locator("#nodes").text_content() == ""


def listen(page, pattern, condition):
    page.get_by_label("Pattern", exact=True).fill(pattern)
    page.get_by_label("Filter", exact=True).fill(condition)
    page.get_by_role("button", name="Listen").click()


def test_it_shows_a_broker_being_killed_and_coming_back(cluster, page):
    nodes = cluster.dev(3)
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    cluster.run("sub", "quakes/#", "--durable", "pager", "--until", "now")
    quakes = cluster.home / "quakes.jsonl"
    quakes.write_text((ROOT / "data/quakes.jsonl").read_text() * 30)
    publish = [TIDINGS, "pub", "quakes/{net}", "--lines", "--file", quakes, "--rate", "300"]
    cluster.start([TIDINGS, "sub", "quakes/+", "--filter", "mag >= 1.5"], "subscribed")
    cluster.start([*publish, "--broker", "n2"], "")

    page.goto(cluster.run("dashboard", "--broker", "n1").strip())
    expect(page.get_by_role("status")).to_have_text("Healthy: 3 of 3 nodes up")
    assert "token" not in page.url
    expect(part(page, "Rate")).to_contain_text(re.compile(r"published [23]\d\d"))
    expect(part(page, "Latency")).to_contain_text(re.compile(r"p99 [\d.]+ m?s"))
    expect(part(page, "Lagging")).to_contain_text("pager")
    listen(page, "quakes/#", "mag >= 4.5")
    expect(page.locator("#samples tbody tr").nth(5)).to_be_visible()
    shown = page.locator("#samples td.text").all_text_contents()
    assert all(float(re.search(r'"mag": ?([\d.]+)', text)[1]) >= 4.5 for text in shown)

    cluster.kill(nodes[1])
    expect(page.get_by_role("status")).to_have_text("Degraded: 2 of 3 nodes up")
    expect(page.locator("#nodes tr.bad")).to_contain_text("n2down")
    expect(page.locator("#overlay line.broken")).to_have_count(2)
    expect(page.locator("#lanes b")).to_have_text([re.compile("n[13]")] * 6)
    expect(part(page, "Failovers")).to_contain_text("n2 has stopped answering")
    expect(page.locator("#timeline rect.bad")).to_have_count(1)
    photograph(page, "down")
    cluster.restart(nodes[1])
    expect(part(page, "Failovers")).to_contain_text("n2 is back")
    assert all(url.startswith(f"http://{nodes[0]['http']}/") for url in requests)

    expect(page.get_by_role("status")).to_have_text("Healthy: 3 of 3 nodes up")
    cluster.kill(nodes[0])
    expect(page.get_by_role("alert")).to_contain_text("n1 does not answer")
    photograph(page, "own-node-down")
    page.get_by_role("link", name="n3").click()
    expect(page.get_by_role("status")).to_have_text("Degraded: 2 of 3 nodes up")
    page.set_viewport_size({"width": 400, "height": 800})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    photograph(page, "narrow")
    assert errors == []


def test_it_needs_an_administrator_and_shows_what_clients_wrote_as_text(cluster, page):
    address = cluster.dev(1)[0]["http"]
    for user, role in [("zoë", "administrator"), ("mona", "monitor")]:
        cluster.run("user", "add", user, "--role", role, "--password", feed="pässword\n")
    cluster.run("sub", "#", "--durable", MARKUP, "--until", "now")
    cluster.run("user", "allow", "mona", "--publish", MARKUP)
    page.goto(f"http://{address}/")

    for user, password, words in [("zoë", "no", "wrong"), ("mona", "pässword", "administrator")]:
        sign_in(page, user, password)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("main")).to_be_hidden()
    photograph(page, "sign-in")
    sign_in(page, "zoë", "pässword")
    listen(page, "#", "a = = 1")
    expect(part(page, "Try")).to_contain_text("column")
    listen(page, "#", "")
    expect(part(page, "Try")).to_contain_text("Listening")
    cluster.run("pub", MARKUP, json.dumps(MARKUP))
    expect(page.locator("#samples td")).to_contain_text([MARKUP, json.dumps(MARKUP)])
    for name in ["Lagging", "Failovers"]:
        expect(part(page, name)).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)

    cluster.run("user", "revoke", "zoë", "--yes")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    expect(page.get_by_role("main")).to_be_hidden()


def test_it_says_first_that_the_majority_is_lost_and_shows_the_rest_as_unknown(cluster, page):
    nodes = cluster.dev(3)
    cluster.run("sub", "t", "--durable", "pager", "--until", "now")
    cluster.run("pub", "t", "waiting")
    cluster.start([TIDINGS, "run", "copy", "--in", "t", "--out", "u", "--", "/bin/cat"], "")
    page.goto(cluster.run("dashboard", "--broker", "n3").strip())
    expect(part(page, "Stages")).to_contain_text("copy")
    expect(part(page, "Lagging")).to_contain_text("pager")
    cluster.kill(nodes[0])
    cluster.kill(nodes[1])
    expect(page.get_by_role("status")).to_have_text("Majority lost: 1 of 3 nodes up")
    expect(page.get_by_role("listitem").first).to_contain_text("the majority is lost")
    expect(page.locator("#nodes tbody tr.bad")).to_have_count(3)
    expect(page.locator("#overlay .good")).to_have_count(0)
    for name in ["Lagging", "Stages"]:
        expect(part(page, name)).to_contain_text("Unknown")
    expect(part(page, "Lagging")).not_to_contain_text("Nobody")
    expect(page.locator("#timeline rect.bad, #timeline rect.warn")).to_have_count(2)
    photograph(page, "majority-lost")


def test_after_a_restart_it_plots_no_old_traffic_and_marks_the_outage(cluster, page):
    node = cluster.dev(1)[0]
    cluster.run("pub", "t", "--lines", feed="1\n" * 100_000)
    link = cluster.run("dashboard").strip()
    cluster.kill(node)
    page.wait_for_timeout(1500)
    cluster.restart(node)
    page.goto(link)
    path = page.locator("#rate path.first")
    wait_for("five readings", lambda: (path.get_attribute("d") or "").count("h0") >= 5)
    assert page.locator("#rate text").all_text_contents()[:3] == ["0", "1", "2"]
    assert not page.locator("#latency path.second").get_attribute("d")
    expect(page.locator("#timeline rect.warn")).to_have_count(1)
    photograph(page, "restarted")


def test_a_full_disk_turns_the_header_red(cluster, page):
    node = cluster.dev(1)[0]
    cluster.kill(node)
    move = 'cp -a "$0" "$0.copy" && mount -t tmpfs -o size=96m tmpfs "$0" && cp -a "$0.copy/." "$0"'
    script = f'PATH=/usr/bin:/bin && {move} && exec "$@"'
    wrapper = ["/usr/bin/unshare", "--map-root-user", "--mount", "/bin/sh", "-c", script]
    process, _ = cluster.start([*wrapper, node["dir"], *node["command"]], "is listening")
    page.goto(cluster.run("dashboard").strip())
    expect(page.get_by_role("status")).to_have_class("good")
    filler = Path(f"/proc/{process.pid}/root{node['dir']}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(96 << 20))
    expect(page.get_by_role("status")).to_have_class("bad")
    expect(part(page, "Health")).to_contain_text("full")
    photograph(page, "full")
    filler.unlink()
    expect(page.get_by_role("status")).to_have_class("good")


def test_a_sign_in_outlasts_a_reload_and_a_sign_out_leaves_nothing_to_go_back_to(cluster, page):
    address = cluster.dev(1)[0]["http"]
    cluster.run("user", "add", "ann", "--role", "administrator", "--password", feed="password\n")
    page.goto(f"http://{address}/")
    sign_in(page, "ann", "password")
    expect(page.get_by_role("main")).to_be_visible()
    page.reload()
    listen(page, "private/#", "")
    expect(part(page, "Try")).to_contain_text("Listening")
    cluster.run("pub", "private/topic", "confidential")
    expect(page.locator("#samples")).to_contain_text("confidential")
    page.get_by_role("button", name="Sign out").click()
    assert is_signed_out(page)
    page.wait_for_timeout(500)
    assert not re.search("confidential|private|127.0.0.1", page.content())

    page.goto(f"http://{address}/ready")
    page.goto(cluster.run("dashboard").strip())
    page.goto(cluster.run("dashboard").strip())
    page.get_by_role("button", name="Sign out").click()
    for _ in range(3):
        page.go_back()
        assert page.url.endswith("/ready") or is_signed_out(page)


def test_signing_out_after_a_failover_leaves_no_sign_in_at_the_first_node(cluster, page):
    nodes = cluster.dev(3)
    page.goto(cluster.run("dashboard", "--broker", "n1").strip())
    page.set_viewport_size({"width": 1280, "height": 400})
    page.locator("#trial").scroll_into_view_if_needed()
    os.kill(nodes[0]["pid"], signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("n1 does not answer")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        page.get_by_role("link", name="n2").click()
        page.wait_for_url(f"http://{nodes[1]['http']}/")
        page.get_by_role("button", name="Sign out").click()
    finally:
        os.kill(nodes[0]["pid"], signal.SIGCONT)
    page.goto(f"http://{nodes[0]['http']}/")
    assert is_signed_out(page)


@pytest.mark.parametrize("width", [360, 1280])
def test_long_topics_fit_and_can_be_read_whole_and_a_sample_keeps_its_time(cluster, page, width):
    cluster.dev(3)
    page.set_viewport_size({"width": width, "height": 740})
    page.goto(cluster.run("dashboard").strip())
    listen(page, "#", "")
    expect(part(page, "Try")).to_contain_text("Listening")
    topics = ["plant/line-07/press/temperature", "/".join(["a-long-level"] * 30)]
    for topic in topics:
        cluster.run("pub", topic, '{"celsius": 71.5}', "--reliability", "best-effort")
        expect(page.get_by_role("cell", name=topic)).to_be_visible()
    is_cut = "element => element.scrollWidth > element.clientWidth"
    for element in page.locator("html, #samples, #samples td").all():
        assert not element.evaluate(is_cut)
    before = page.locator("#samples").text_content()
    page.wait_for_timeout(1500)
    assert page.locator("#samples").text_content() == before
    photograph(page, f"topics-{width}")


def test_a_client_certificate_signs_in_until_its_holder_signs_out(cluster, page):
    origin, keys = f"https://127.0.0.1:{cluster.serve()[1]['https']}", cluster.home / "ann"
    cluster.run("user", "add", "ann", "--role", "administrator")
    cluster.run("user", "certificate", "ann", "--pem", keys)
    own = {"origin": origin, "certPath": keys / "certificate.pem", "keyPath": keys / "key.pem"}
    page = page.context.browser.new_page(client_certificates=[own], ignore_https_errors=True)
    page.goto(origin)
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    assert is_signed_out(page)
    photograph(page, "certificate")
    page.get_by_role("button", name="Use my certificate").click()
    expect(page.get_by_role("status")).to_have_text("Healthy: 1 of 1 nodes up")


class Proxy(BaseHTTPRequestHandler):
    """A reverse proxy that serves a node under /tidings/ and forwards the Host header."""

    def forward(self):
        node = HTTPConnection(self.server.node)
        if not self.path.startswith("/tidings/"):
            return self.send_error(404)
        node.request(self.command, self.path.removeprefix("/tidings"), headers=self.headers)
        response = node.getresponse()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        while chunk := response.read1():
            self.wfile.write(chunk)

    do_GET = do_POST = forward


def test_it_works_behind_a_reverse_proxy_under_a_path(cluster, page):
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.node = cluster.dev(1)[0]["http"]
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        cluster.run("user", "add", "ann", "--role", "administrator", "--password", feed="password")
        page.goto(f"http://localhost:{proxy.server_port}/tidings/")
        sign_in(page, "ann", "password")
        listen(page, "#", "")
        expect(part(page, "Try")).to_contain_text("Listening")
        cluster.run("pub", "t", "through")
        expect(page.locator("#samples")).to_contain_text("through")
        page.reload()
        expect(page.get_by_role("status")).to_have_text("Healthy: 1 of 1 nodes up")
        photograph(page, "proxy")
        proxy.shutdown()


def test_a_simulator_report_explains_its_phases_breaks_its_lines_and_fits_a_phone(cluster, page):
    report = cluster.home / "report.html"
    cluster.run("sim", "run", "power-loss", "--runs", "1", "--report", report)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(report.as_uri())
    expect(page.get_by_role("term")).to_contain_text(["detection", "election", "resume"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    longest_step = """lines => Math.max(...lines.filter(line => line.points.length > 9).flatMap(
        line => [...line.points].slice(1).map((point, n) => point.x - line.points[n].x)))"""
    assert 0 < page.locator("svg").last.locator("polyline").evaluate_all(longest_step) < 20
    photograph(page, "report")


def test_it_shows_keys_and_schedules_as_text_until_a_sign_out(cluster, page):
    cluster.dev(1)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    for number in range(3):
        cluster.run("kv", "put", "config", f"pump/{number}", "40")
    cluster.run("kv", "put", "config", MARKUP, MARKUP, "--ttl", "1h")
    cluster.run("pub", MARKUP, "go", "--cron", "0 6 * * *", "--schedule", "daily")
    page.goto(cluster.run("dashboard").strip())
    expect(part(page, "Keys, ids")).to_contain_text("4 of 2.1M")
    expect(part(page, "Keys, ids")).to_contain_text("5 writes stored")

    page.get_by_label("Bucket", exact=True).fill("a#")
    page.get_by_role("button", name="Show keys").click()
    expect(part(page, "Look into")).to_contain_text("the name of a bucket")
    page.get_by_label("Bucket", exact=True).fill("config")
    page.get_by_role("button", name="Show keys").click()
    expect(page.locator("#keys li")).to_have_text([MARKUP, "pump/0", "pump/1", "pump/2"])
    page.get_by_role("button", name=MARKUP).click()
    expect(page.locator("#key-value pre")).to_have_text(MARKUP)
    page.get_by_role("button", name="Show schedules").click()
    expect(page.locator("#schedules td")).to_contain_text(["daily", MARKUP, "0 6 * * * in UTC"])
    expect(page.locator("main img")).to_have_count(0)
    photograph(page, "keys")

    page.get_by_role("button", name="Sign out").click()
    for name in ["keys", "key-value", "schedules", "indexes"]:
        expect(page.locator(f"#{name}")).to_be_empty()
    assert errors == []


def test_a_browser_saves_a_stored_page_instead_of_showing_it(cluster, page):
    address = cluster.dev(1)[0]["http"]
    connection = HTTPConnection(address)
    connection.request("PUT", "/v1/kv/b/page", "<title>ran</title>", {"Content-Type": "text/html"})
    assert connection.getresponse().status == 200
    page.goto(f"http://{address}/")
    with page.expect_download():
        page.evaluate("location.assign('v1/kv/b/page')")
    assert page.title() == "Tidings"
