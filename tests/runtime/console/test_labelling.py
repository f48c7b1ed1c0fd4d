"""Labelling in a real browser: every answer lands on its own picture, once, and can be corrected."""

import shutil
from urllib.parse import parse_qs, urlsplit

import cv2
import pytest
from playwright.sync_api import expect
from support import Daemon, import_table, make_table, picture, write_clip

from roadscene.data.examples import read_examples
from roadscene.data.tables import read_table, write_table
from roadscene.runtime.buffer.labels import Batch
from roadscene.runtime.state import State
from roadscene.train.refine import Acquisition, refine
from roadscene.train.settings import RefineSettings, TrainSettings


@pytest.fixture(scope="module")
def driven(tmp_path_factory, bundle):
    """A state folder with unlabelled frames, from a camera that is higher than it is wide."""
    folder = tmp_path_factory.mktemp("driven")
    frames = [picture("red", seed=seed, shape=(96, 72)) for seed in range(16)]
    clip, options = write_clip(folder / "portrait.avi", frames, fps=6), ["--publish", "inproc://labels"]
    assert Daemon(folder, bundle, [clip], "buffer.spacing_s = 0.01", options=options, publish=False).process.wait() == 0
    return folder / "state"


@pytest.fixture
def state(driven, tmp_path):
    return State(shutil.copytree(driven, tmp_path / "state", ignore=shutil.ignore_patterns("*.sock")))


@pytest.fixture(scope="module")
def asked(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("asked")
    pool = make_table(folder / "pool", 90, seed=5)
    refine(
        str(checkpoint), [], folder / "model", TrainSettings(refine=RefineSettings(budget=60)), Acquisition(pool, pool)
    )
    return folder


@pytest.fixture
def round_table(asked, tmp_path):
    return shutil.copytree(asked, tmp_path / "asked") / "model/round-1.csv"


def open_tab(page, address, tab="label"):
    page.goto(f"{address.partition('?')[0]}#{tab}")
    return page


def shown(page):
    """Waits until a picture can be accepted, and gives its key."""
    expect(page.locator("#accept")).to_have_attribute("aria-disabled", "false")
    return parse_qs(urlsplit(page.locator("#question img").get_attribute("src")).query)["key"][0]


def answer(page, *keys):
    """Returns the number of the buffer's frame that it was for."""
    key = shown(page)
    for one in (*keys, "Enter"):
        page.keyboard.press(one)
    expect(page.locator(f"#question img[src*='{key}']")).to_have_count(0)
    return int(key.partition("-")[0]) if "-" in key else key


def undo(page):
    expect(page.locator("#undo")).to_have_attribute("aria-disabled", "false")
    with page.expect_response("**/api/undo*"):
        page.keyboard.press("z")


def roads(state):
    return {frame.id: frame.labels.get("road") for frame in state.buffer().labels.labelled_frames().values()}


def cells(table):
    return [row for _, row in read_table(table)]


def rewrite(table, rows):
    write_table(table, list(rows[0]), [list(row.values()) for row in rows])


def test_a_picture_that_is_slow_gone_or_only_just_shown_cannot_be_accepted(page, console, state):
    held = []
    page.route("**/api/jpeg*", lambda route: held.append(route))
    open_tab(page, console("--state", state.path))
    expect(page.locator("#question")).to_contain_text("Loading")
    page.keyboard.press("Enter")
    held.pop().abort()
    expect(page.locator("#question")).to_contain_text("cannot be shown")
    page.keyboard.press("Enter")
    page.unroute("**/api/jpeg*")
    page.keyboard.press("s")
    frame = int(shown(page).partition("-")[0])
    assert roads(state) == {}
    assert page.evaluate(
        "(({naturalWidth: w, naturalHeight: h}) => w / h)(document.querySelector('#question img'))"
    ) == pytest.approx(0.75, abs=0.01)
    page.evaluate("accept.click(); new Promise((done) => setTimeout(() => done(accept.click()), 90))")
    expect(page.locator("#progress")).to_contain_text("1 saved, 1 skipped")
    shown(page)
    assert roads(state) == {frame: "red"}


def test_enter_is_the_focused_controls_own_and_the_focus_stays(page, console, state):
    open_tab(page, console("--state", state.path))
    shown(page)
    buttons = page.locator("#question .attributes button")
    places = [button.bounding_box() for button in buttons.all()]
    buttons.first.press("Enter")
    expect(buttons.first).to_have_attribute("aria-pressed", "true")
    expect(buttons.first).to_be_focused()
    page.locator("#skip").press("Enter")
    shown(page)
    expect(page.locator("#skip")).to_be_focused()
    assert [button.bounding_box() for button in buttons.all()] == places
    page.get_by_role("link", name="Models").press("Enter")
    expect(page.locator("#update")).to_be_visible()
    assert roads(state) == {}


def test_undo_takes_this_tabs_own_answer_after_a_restart_a_reload_and_a_lost_reply(page, console, state):
    address = console("--state", state.path)
    first = answer(open_tab(page, address), "2")
    other = open_tab(page.context.new_page(), address)
    others = answer(other, "1")
    console.replace(address, "--state", state.path)
    page.bring_to_front()
    page.reload()
    undo(page)
    assert roads(state) == {others: "blue"} and shown(page).startswith(f"{first}-")

    page.route("**/api/answer*", lambda route: (route.fetch(), route.abort()))
    page.keyboard.press("Enter")
    expect(page.locator("#notices")).to_contain_text("may not be saved")
    assert roads(state) == {others: "blue", first: "green"} and len(state.buffer().labels.records()) == 2
    undo(page)
    assert roads(state) == {others: "blue"}


def test_two_tabs_cannot_overrule_each_other_unseen(page, console, state):
    address = console("--state", state.path)
    other = open_tab(page.context.new_page(), address)
    assert shown(open_tab(page, address)) == shown(other)
    frame = answer(other, "1")
    page.bring_to_front()
    page.keyboard.press("Enter")
    expect(page.locator("#notices")).to_contain_text("labelled road=blue elsewhere")
    expect(page.locator("#question h3").first).to_contain_text("labelled blue by console, a person")
    assert roads(state) == {frame: "blue"}


def test_an_answer_from_before_a_reload_is_corrected_alone(page, console, state):
    open_tab(page, console("--state", state.path))
    frames = [answer(page) for _ in range(4)]
    page.reload()
    expect(page.locator("#answered .tile")).to_have_count(4)
    page.locator("#answered .tile").last.click()
    expect(page.locator("#correction img")).to_be_visible()
    page.locator("#correction").get_by_role("button", name="green").click()
    expect(page.locator("#save")).to_have_attribute("aria-disabled", "false")
    page.keyboard.press("Enter")
    expect(page.locator("#answered .tile").first).to_contain_text("green")
    assert roads(state) == dict(zip(frames, ["green", "red", "red", "red"]))


def test_a_sensors_label_is_named_and_cannot_tell_takes_it_away(page, console, state):
    buffer = state.buffer()
    buffer.db.write(
        lambda: buffer.labels.add(buffer.frames.numbers(), {"road": "blue"}, "rain sensor", Batch("sensor"))
    )
    open_tab(page, console("--state", state.path))
    expect(page.locator("#question h3")).to_contain_text(["blue by rain sensor, a program", "the model's guess"])
    frame = answer(page, "x")
    assert roads(state)[frame] is None and list(roads(state).values()).count("blue") == len(buffer.frames.numbers()) - 1


def test_a_tab_that_was_opened_on_another_store_saves_nothing(page, console, state, round_table):
    address, before = console("--round", round_table), round_table.read_bytes()
    shown(open_tab(page, address))
    console.replace(address, "--state", state.path)
    page.keyboard.press("Enter")
    expect(page.locator("#notices")).to_contain_text("another round or vehicle")
    assert roads(state) == {} and round_table.read_bytes() == before


def test_a_round_asks_what_is_missing_and_keeps_what_was_filled_in_elsewhere(page, console, round_table):
    guesses = round_table.with_suffix(".guesses.json")
    guesses.write_text(guesses.read_text().replace('"blue"', '"<img src=x id=markup>"'))
    rows = [row | {"lane": ""} for row in cells(round_table)[:3]]
    rows[0] |= {"road": "green", "road_type": "na"}
    rows[1] |= {"road": "Red", "lane": "<b>left"}
    rewrite(round_table, rows)
    open_tab(page, console("--round", round_table))
    expect(page.locator("#progress")).to_contain_text("3 pictures to go")
    assert not page.locator("#markup").count() and not page.get_by_role("link", name="Live").is_visible()
    shown(page)
    page.get_by_label("A new class of lane").fill("Right")
    page.get_by_label("A new class of lane").press("Enter")
    expect(page.locator("#accept")).to_be_focused()
    answer(page)
    answer(page, "ArrowDown", "x")
    shown(page)
    rewrite(round_table, [*cells(round_table)[:2], rows[2] | {"road": "green"}])
    page.keyboard.press("s")
    expect(page.locator("#progress")).to_have_text("That was the last. 2 saved, 1 skipped.")
    assert [example.labels for example in read_examples(round_table)] == [
        {"road": "green", "road_type": "na", "lane": "right"},
        {"road": "red", "lane": "b_left"},
        {"road": "green"},
    ]
    undo(page)
    assert cells(round_table)[1] == rows[1]
    shown(page)
    page.keyboard.press("s")
    page.get_by_role("button", name="Ask the skipped ones again").click()
    expect(page.locator("#progress")).to_contain_text("2 pictures to go")


def test_the_grid_gives_the_true_labels_in_a_fifth_of_the_actions(page, console, round_table):
    """Three pictures are repainted after the model has guessed, so those are the exceptions."""
    truth = {example.path: example.labels for example in read_examples(round_table.parents[1] / "pool/labels.csv")}
    asked = read_examples(round_table)
    for example in [one for one in asked if truth[one.path]["road"] == "red"][:3]:
        truth[example.path]["road"] = "green"
        cv2.imwrite(str(example.path), picture("green", truth[example.path]["road_type"]))
    open_tab(page, address := console("--round", round_table), "grid")
    store = page.request.get(f"{address.partition('?')[0]}api/about").json()["store"]
    questions = page.request.get(f"{address.partition('?')[0]}api/questions?store={store}").json()
    paths, actions = {question["key"]: example.path for question, example in zip(questions, asked)}, 0
    page.set_viewport_size({"width": 1400, "height": 1100})
    title = page.locator("#grid-title")
    expect(title).to_contain_text("guess")
    while "road is" in title.inner_text():
        expect(page.locator("#grid-accept")).to_have_attribute("aria-disabled", "false")
        name, tiles = title.inner_text().rpartition(" ")[2], page.locator("#grid-tiles .tile").element_handles()
        for tile in tiles:
            if truth[paths[tile.evaluate("(tile) => tile.picture.key")]]["road"] != name:
                tile.click()
                actions += 1
        expect(page.locator("#grid-accept")).to_contain_text("Accept")
        page.keyboard.press("Enter")
        actions += 1
        tiles[0].wait_for_element_state("hidden")
    assert [one.labels for one in read_examples(round_table)] == [{"road": truth[one.path]["road"]} for one in asked]
    assert actions <= (len(asked) + 3) / 5


def test_labels_are_browsed_corrected_and_withdrawn_singly_or_whole(page, console, state, tmp_path):
    table = make_table(tmp_path / "few", 12, seed=6, splits=["train"])
    batch, before = import_table(state.path, table.rename(table.with_name("<i>few.csv"))).batch, roads(state)
    open_tab(page, console("--state", state.path), f"browse?batch={batch}&attribute=road&name=red")
    expect(page.locator("#found-tiles .tile").first).to_contain_text("by import:<i>few.csv, a person")
    page.get_by_label("Should be").select_option("blue")
    page.get_by_role("button", name="Correct all").click()
    expect(page.locator("#found")).to_have_text("No such label.")
    assert roads(state) == {frame: name.replace("red", "blue") for frame, name in before.items()} != before
    page.get_by_role("button", name="Undo the correction").click()
    expect(page.locator("#found")).to_contain_text("Choose one")
    assert roads(state) == before

    page.locator("#by-class").select_option("")
    expect(page.locator("#found")).to_contain_text("12 pictures")
    page.locator("#found-tiles .tile").first.click()
    page.get_by_role("button", name="Withdraw", exact=True).click()
    expect(page.locator("#found")).to_contain_text("11 pictures")
    page.keyboard.press("Escape")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Withdraw all").click()
    expect(page.locator("#found")).to_have_text("No such label.")
    assert roads(state) == {}


def test_a_press_on_a_tile_counts_even_if_its_picture_arrives_meanwhile(page, console, state, tmp_path):
    import_table(state.path, make_table(tmp_path / "one", 1, splits=["train"]))
    held = []
    page.route("**/api/jpeg?*", lambda route: held.append(route))
    with page.expect_request("**/api/jpeg?*"):
        open_tab(page, console("--state", state.path), "browse")
    page.locator("#found-tiles .frame").hover()
    page.mouse.down()
    held[0].continue_()
    expect(page.locator("#found-tiles img")).to_be_visible()
    page.mouse.up()
    expect(page.locator("#correction")).to_be_visible()


def test_no_tab_scrolls_sideways_or_has_faint_text(page, console, state, lesson, assert_legible):
    import_table(state.path, lesson)
    address = console("--state", state.path)
    for tab, part in {"label": "img", "grid": "img", "browse": "img", "models": "article"}.items():
        expect(open_tab(page, address, tab).locator(f"#{tab}-tab {part}").first).to_be_visible()
        assert_legible()
