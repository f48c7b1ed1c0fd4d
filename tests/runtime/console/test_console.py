"""Live and Models in a real browser, over the real daemon, and who may use the console."""

import json
import os
import re
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from support import PATIENCE_S, as_json, import_table, make_table, until

from roadscene.runtime.state import State


def test_every_camera_is_shown_and_a_dead_one_is_plain_on_every_tab(page, console, start, clip, camera):
    sources = clip, f"rear={camera.url}"
    daemon = start(*sources, options=["--loop"]).ready()
    page.goto(console("--state", daemon.state).partition("?")[0])
    expect(page.locator(".camera h2")).to_have_text(["front is working", "rear is working"])
    expect(page.locator(".readings strong")).to_have_text(["red", "none"] * 2)
    expect(page.locator(".camera img")).to_have_count(2)
    expect(page.locator(".camera").first).to_contain_text(re.compile("[Ff]amiliar"))
    expect(page.locator(".track span").first).to_have_attribute("title", "red")

    camera.close()
    expect(page.locator(".camera h2").last).to_have_text("rear has no signal")
    expect(page.locator(".camera img")).to_have_count(1)
    for tab in ("Label", "Grid", "Browse", "Models"):
        page.get_by_role("link", name=tab).click()
        expect(page.locator("#notices")).to_contain_text(re.compile("Camera rear has no signal: it.*check"))

    camera.open()
    daemon.stop()
    expect(page.locator("#notices")).to_contain_text("The daemon is away")
    page.route("**/api/update*", lambda route: route.abort())
    page.get_by_role("button", name="Update now").click()
    expect(page.locator("#notices")).to_contain_text("not answering")
    start(*sources, options=["--loop"])
    expect(page.locator("#notices")).to_be_empty()


def test_an_outcome_leads_to_the_labels_at_fault_and_a_version_is_rolled_back(
    page, console, start, clip, lesson, tmp_path
):
    daemon, swap = start(clip, options=["--loop"]).ready(), {"red": "blue", "blue": "green", "green": "red"}
    batch = import_table(daemon.state, make_table(tmp_path, 60, seed=5, splits=["train"], relabel=swap)).batch
    import_table(daemon.state, lesson)
    page.goto(console("--state", daemon.state).partition("?")[0] + "#models")
    page.get_by_role("button", name="Update now").click()
    expect(page.locator("#history article")).to_contain_text(re.compile(r"Promoted.*It is better on \d+ held-out"))
    expect(page.locator("#history details[open] table")).to_contain_text("retention set")
    page.get_by_role("button", name="Go to this version").click()
    expect(page.locator("#history article > strong")).to_have_text(["Rolled back", "Promoted"])
    assert as_json("status", "--state", daemon.state)["model"].endswith("-v0")

    page.get_by_role("link", name=f"set aside: batch {batch}").click()
    expect(page.locator("#found")).to_contain_text("of 60 pictures")
    expect(page.locator("#set-aside")).to_contain_text("contradict the model")
    page.get_by_role("button", name="Learn from it after all").click()
    expect(page.locator("#set-aside")).to_be_hidden()
    assert State(daemon.state).line().ledger().batches_put_back == [batch]


def test_an_update_without_a_daemon_shows_its_stage_after_a_reload_and_is_cancelled(page, console, start, clip, lesson):
    (daemon := start(clip, config="update.epochs = 100000")).to_the_end()
    import_table(daemon.state, lesson)
    page.goto(console("--state", daemon.state).partition("?")[0] + "#models")
    page.get_by_role("button", name="Update now").click()
    expect(page.locator("#learning")).to_contain_text("An update has run")
    page.reload()
    expect(page.locator("#learning")).to_contain_text(re.compile(r"has run for \d+ s: \w+"))
    page.get_by_role("button", name="Cancel the update").click()
    expect(page.locator("#history")).to_contain_text("was cancelled")


def fetch(address, path="/api/about", method="GET", body=None, **headers):
    connection = HTTPConnection("127.0.0.1", urlsplit(address).port, timeout=PATIENCE_S)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    return connection.getresponse()


def test_other_origins_host_names_and_users_are_refused(console, start, clip):
    (daemon := start(clip)).to_the_end()
    address = console("--state", daemon.state)
    store = json.load(fetch(address))["store"]
    assert json.load(fetch(address, f"/api/history?store={store}"))["history"] == []
    assert fetch(address, Host="rebound.example").status == 403
    assert fetch(address, "/api/update", "POST", Origin="http://other.example").status == 403
    assert fetch(address, "/api/about", Sec_Fetch_Site="cross-site").status == 403
    (question, *_) = json.load(fetch(address, f"/api/questions?store={store}"))
    for key, name in ((question["key"], "pink"), (question["key"] + "0", "red"), ("9" * 30, "red")):
        body = json.dumps({"given_at": 1, "pictures": [{"key": key, "classes": {"road": name}}]})
        assert json.load(fetch(address, f"/api/answer?store={store}", "POST", body))["error"]
    assert json.load(fetch(address, f"/api/answer?store={store}", "POST", b"["))["error"]
    if os.getuid() == 0:
        script = f"import http.client as h, encodings.idna, os; os.setuid(65534); c = h.HTTPConnection('127.0.0.1', {urlsplit(address).port}); c.request('GET', '/api/about'); print(c.getresponse().status)"  # noqa: E501
        assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"401"

    shared = console("--state", daemon.state, "--host", "0.0.0.0")
    assert [fetch(shared).status, fetch(shared, "/?token=wrong").status] == [401, 401]
    cookie = fetch(shared, f"/?{urlsplit(shared).query}").getheader("Set-Cookie").partition(";")[0]
    assert fetch(shared, Cookie=cookie).status == 200
    second = console("--state", daemon.state, "--host", "0.0.0.0")
    its_cookie = fetch(second, f"/?{urlsplit(second).query}").getheader("Set-Cookie")
    assert its_cookie.partition("=")[0] != cookie.partition("=")[0]


def test_a_shared_control_socket_shows_no_picture(start, clip):
    from roadscene.runtime.client import Control, RoadsceneError
    from roadscene.runtime.messages import View, ViewRequest

    shared = f"ipc://{start.folder}/shared"
    daemon = start(clip, options=["--loop"], config=f'control.endpoint = "{shared}"').ready()
    assert until(lambda: daemon.control.send(ViewRequest("front"), View).jpeg) and Control(shared).status().running
    with pytest.raises(RoadsceneError, match="own socket"):
        Control(shared).send(ViewRequest("front"), View)
