import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE_S

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

# Of every visible text: its colour against all the backgrounds behind it, by WCAG's formula.
LOWEST_CONTRAST = """() => {
  const parts = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 10.31 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const canvas = document.body.appendChild(document.createElement("div"));
  canvas.style.background = "Canvas";
  const behind = (node) => {
    const [r, g, b, opacity = 1] = parts(getComputedStyle(node ?? canvas).backgroundColor);
    if (opacity === 1) return [r, g, b];
    return behind(node.parentElement).map((under, channel) => opacity * [r, g, b][channel] + (1 - opacity) * under);
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const texts = [...document.querySelectorAll("body *")].filter((node) => hasText(node) && node.checkVisibility());
  return Math.min(...texts.map((node) => {
    const lights = [parts(getComputedStyle(node).color), behind(node)].map(light);
    return Math.max(...lights) / Math.min(...lights);
  }));
}"""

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


@pytest.fixture(params=[(360, "light"), (768, "dark")], ids=["light phone", "dark tablet"])
def assert_legible(page, request):
    width, scheme = request.param
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)

    def check():
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5

    return check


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
