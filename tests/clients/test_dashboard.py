"""The dashboard, in Chromium. With SCREENSHOTS set to a folder, it leaves pictures there."""

import json
import os
import re

from conftest import ROOT, TIDINGS
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def part(page, name):
    return page.get_by_role("region", name=name)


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
    expect(page.get_by_role("status")).to_have_text("3 of 3 nodes up")
    assert "token" not in page.url
    expect(part(page, "Rate")).to_contain_text(re.compile(r"published [23]\d\d"))
    expect(part(page, "Latency")).to_contain_text(re.compile(r"p99 [\d.]+ m?s"))
    expect(part(page, "Lagging")).to_contain_text("pager")
    listen(page, "quakes/#", "mag >= 4.5")
    expect(page.locator("#samples tbody tr").nth(5)).to_be_visible()
    shown = page.locator("#samples td.text").all_text_contents()
    assert all(float(re.search(r'"mag": ?([\d.]+)', text)[1]) >= 4.5 for text in shown)

    cluster.kill(nodes[1])
    expect(page.get_by_role("status")).to_have_text("2 of 3 nodes up")
    expect(page.locator("#nodes tr.bad")).to_contain_text("n2down")
    expect(page.locator("#overlay line.broken")).to_have_count(2)
    expect(page.locator("#lanes b")).to_have_text([re.compile("n[13]")] * 6)
    expect(part(page, "Failovers")).to_contain_text("n2 has stopped answering")
    expect(page.locator("#timeline rect.bad")).to_have_count(1)
    photograph(page, "down")
    cluster.restart(nodes[1])
    expect(part(page, "Failovers")).to_contain_text("n2 is back")
    assert all(url.startswith(f"http://{nodes[0]['http']}/") for url in requests)

    expect(page.get_by_role("status")).to_have_text("3 of 3 nodes up")
    cluster.kill(nodes[0])
    expect(page.get_by_role("alert")).to_contain_text("n1 does not answer")
    photograph(page, "own-node-down")
    page.get_by_role("link", name="n3").click()
    expect(page.get_by_role("status")).to_have_text("2 of 3 nodes up")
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

    def sign_in(user, password):
        page.get_by_label("User", exact=True).fill(user)
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Sign in").click()

    for user, password, words in [("zoë", "no", "wrong"), ("mona", "pässword", "administrator")]:
        sign_in(user, password)
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_role("main")).to_be_hidden()
    photograph(page, "sign-in")
    sign_in("zoë", "pässword")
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
