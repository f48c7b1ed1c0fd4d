"""The touches that the console's grid takes for the true labels, in a real browser, beside one picture at a time."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import rig
from kaa import ATTRIBUTES
from playwright.sync_api import Page, expect, sync_playwright
from vehicle import split

from roadscene.data.examples import read_examples
from roadscene.data.guesses import write_guesses
from roadscene.data.tables import write_table
from roadscene.runtime.console.round_store import RoundStore

PICTURES = 240


def label_in_the_grid(page: Page, truth: dict[str, dict[str, str]]) -> Counter[str]:
    """As a person who makes no mistake would. Where most of a page is wrong, they mark the rest and invert."""
    touches: Counter[str] = Counter()
    title, accept = page.locator("#grid-title"), page.locator("#grid-accept")
    expect(title).to_contain_text("guess")
    while "guess" in (words := title.inner_text()):
        attribute, _, name = words.split()[-3:]
        tiles = page.locator("#grid-tiles .tile").element_handles()
        wrong = [tile for tile in tiles if truth[tile.evaluate("(tile) => tile.picture.key")][attribute] != name]
        right = [tile for tile in tiles if tile not in wrong]
        presses = min(wrong, [*right, page.locator("#grid-invert")], key=len)
        expect(accept).to_have_attribute("aria-disabled", "false")
        for button in presses:
            button.click()
        expect(accept).to_contain_text("Accept")
        accept.click()
        touches[attribute] += len(presses) + 1
        tiles[0].wait_for_element_state("hidden")
    return touches


def main(data: Path) -> None:
    examples = [example for example in split(data, "bdd100k", "test") if len(example.labels) == len(ATTRIBUTES)]
    examples, table = examples[:PICTURES], rig.WORK / "grid.csv"
    lines = map(json.loads, rig.roadscene("classify", *(example.path for example in examples), "--json").splitlines())
    guesses = {line["path"]: {name: line["probs"][name] for name in ATTRIBUTES} for line in lines}
    write_table(table, ["path", *ATTRIBUTES], [[str(example.path), *[""] * len(ATTRIBUTES)] for example in examples])
    write_guesses(table, guesses)
    truth = {question.key: example.labels for question, example in zip(RoundStore(table).questions(), examples)}

    command = [*rig.ROADSCENE, "console", "--round", str(table), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console, sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            expect.set_options(timeout=60_000)
            page.goto(console.stdout.readline().split()[-1].partition("?")[0] + "#grid")
            touches = label_in_the_grid(page, truth)
        finally:
            console.kill()
    assert [example.labels for example in read_examples(table)] == [example.labels for example in examples]

    wrong: Counter[str] = Counter()
    for example in examples:
        for name, probs in guesses[str(example.path)].items():
            wrong[name] += max(probs, key=probs.get) != example.labels[name]
    wrong["all three"], touches["all three"] = wrong.total(), touches.total()
    for name, count in wrong.items():
        rig.record("grid_actions", name, {"wrong": count, "singly": PICTURES + count, "grid": touches[name]})


if __name__ == "__main__":
    main(rig.arguments(__doc__).data)
