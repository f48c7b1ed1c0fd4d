"""The console in a real browser, over the real daemon."""

import json
import os
import re
import shutil
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE_S, as_json, import_table, make_table, until

from roadscene.data.examples import read_examples
from roadscene.runtime.state import State
from roadscene.train.refine import Acquisition, refine
from roadscene.train.settings import RefineSettings, TrainSettings

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(r.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def console():
    started = []

    def console(*options):
        command = [sys.executable, "-m", "roadscene", "console", "--port", "0", *map(str, options)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1].stdout.readline().split()[-1]

    yield console
    for process in started:
        process.kill()
        process.communicate()


def test_watch_label_update_and_roll_back(page, console, start, clip, lesson):
    daemon = start(clip, f"rear={clip}", options=["--loop"], config="buffer.spacing_s = 0.01").ready()
    page.goto(console("--state", daemon.state).partition("?")[0])
    expect(page.locator(".reading strong")).to_have_text(["red", "none"])
    expect(page.locator(".key span").first).to_have_text("red")
    expect(page.locator(".track span").first).to_have_attribute("title", "red")
    expect(page.locator("#camera")).to_have_js_property("naturalWidth", 720)
    page.get_by_role("button", name="rear").click()
    expect(page.locator("#figures")).to_contain_text(re.compile(r"rear · \d.* latency \d"))

    until(lambda: daemon.control.status().buffer.frames >= 5)
    page.get_by_role("link", name="Label").click()
    expect(page.locator("#progress")).to_contain_text("1 of")
    for key in ("Enter", "2", "x", "Enter", "s", "1", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#progress")).to_contain_text("5 of")
    page.keyboard.press("z")
    expect(page.locator("#progress")).to_contain_text("4 of")
    expect(page.locator("#attributes [aria-pressed=true]").first).to_contain_text("blue")
    accepted, changed = State(daemon.state).buffer().labels.records()
    assert (accepted.origin, accepted.labels["road"], len(accepted.labels)) == ("console", "red", 2)
    assert changed.labels == {"road": "green", "road_type": None}

    import_table(daemon.state, lesson)
    page.get_by_role("link", name="Models").click()
    page.get_by_role("button", name="Update now").click()
    expect(page.locator("#versions article").first).to_contain_text(re.compile("v1in use.*road_typeretention set"))
    daemon.frames.first(lambda m: m["model"].endswith("-v1"))
    page.get_by_role("button", name="Roll back to this").click()
    expect(page.locator("#history article > strong")).to_have_text(["rollback", "promoted"])
    assert as_json("status", "--state", daemon.state)["model"].endswith("-v0")

    daemon.stop()
    expect(page.get_by_role("alert")).to_contain_text("The daemon is away")
    expect(page.locator(".reading")).to_have_count(0)


def test_a_refine_round_is_labelled_and_names_stay_text(page, console, checkpoint, tmp_path):
    pool, out = make_table(tmp_path / "pool", 20, seed=5), tmp_path / "model"
    refine(str(checkpoint), [], out, TrainSettings(refine=RefineSettings(budget=3)), Acquisition(pool, pool))
    guesses = out / "round-1.guesses.json"
    guesses.write_text(guesses.read_text().replace('"blue"', '"<img src=x id=markup>"'))
    page.goto(console("--round", out / "round-1.csv"))
    expect(page.locator("#attributes")).to_contain_text("<img src=x id=markup>")
    expect(page.locator("#question")).to_have_js_property("naturalWidth", 896)
    assert not page.locator("#markup").count() and not page.get_by_role("link", name="Live").is_visible()
    for key in ("3", "1", "Enter", "2", "x", "Enter", "s"):
        page.keyboard.press(key)
    expect(page.locator("#progress")).to_have_text("All 3 are done.")
    labels = [example.labels for example in read_examples(out / "round-1.csv")]
    assert labels == [{"road": "red", "road_type": "na"}, {"road": "green"}, {}]


def fetch(address, path="/api/history", method="GET", body=None, **headers):
    connection = HTTPConnection("127.0.0.1", urlsplit(address).port, timeout=PATIENCE_S)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    return connection.getresponse()


def test_other_origins_host_names_and_users_are_refused(console, start, clip):
    (daemon := start(clip)).to_the_end()
    address = console("--state", daemon.state)
    assert json.load(fetch(address))["history"] == []
    assert fetch(address, Host="rebound.example").status == 403
    assert fetch(address, "/api/update", "POST", Origin="http://other.example").status == 403
    assert fetch(address, "/api/picture?id=1", Sec_Fetch_Site="cross-site").status == 403
    for body in (b"[", b'{"id": 1, "labels": {"road": "pink"}}', b'{"id": 999, "labels": {"road": "red"}}'):
        assert json.load(fetch(address, "/api/answer", "POST", body))["error"]
    if os.getuid() == 0:
        script = f"import http.client as h, encodings.idna, os; os.setuid(65534); c = h.HTTPConnection('127.0.0.1', {urlsplit(address).port}); c.request('GET', '/api/picture?id=1'); print(c.getresponse().status)"  # noqa: E501
        assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"401"

    shared = console("--state", daemon.state, "--host", "0.0.0.0")
    assert [fetch(shared).status, fetch(shared, "/?token=wrong").status] == [401, 401]
    cookie = fetch(shared, f"/?{urlsplit(shared).query}").getheader("Set-Cookie").partition(";")[0]
    assert fetch(shared, Cookie=cookie).status == 200


def test_a_shared_control_socket_shows_no_picture(start, clip):
    from roadscene.runtime.client import Control, RoadsceneError
    from roadscene.runtime.messages import View, ViewRequest

    shared = f"ipc://{start.folder}/shared"
    daemon = start(clip, options=["--loop"], config=f'control.endpoint = "{shared}"').ready()
    assert until(lambda: daemon.control.send(ViewRequest("front"), View).jpeg) and Control(shared).status().running
    with pytest.raises(RoadsceneError, match="own socket"):
        Control(shared).send(ViewRequest("front"), View)
