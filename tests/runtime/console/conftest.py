import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE_S

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """`page.context.new_page()` is a second tab."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(1000 * PATIENCE_S)
    context.on("weberror", lambda error: faults.append(str(error.error)))
    context.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or faults.append(r.url))
    yield context.new_page()
    context.close()
    assert not faults


class Consoles:
    def __init__(self):
        self.running = {}

    def __call__(self, *options, port=0):
        """Returns its address, with the token."""
        command = [sys.executable, "-m", "roadscene", "console", "--port", *map(str, (port, *options))]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        address = process.stdout.readline().split()[-1]
        self.running[address] = process
        return address

    def stop(self, address):
        process = self.running.pop(address)
        process.kill()
        process.communicate()

    def replace(self, address, *options):
        self.stop(address)
        return self(*options, port=urlsplit(address).port)


@pytest.fixture
def console():
    consoles = Consoles()
    yield consoles
    for address in list(consoles.running):
        consoles.stop(address)
