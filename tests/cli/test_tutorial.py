"""The tutorial and the docs' examples, word for word, with the real starter and the real teacher."""

import json
import shlex
import subprocess
import sys
from urllib.request import urlopen

import cv2
import numpy as np
import pytest
from support import PATIENCE_S, blocks, until, write_clip

from roadscene.data import rendered_drive
from roadscene.runtime.client.commands import default_state, is_running

pytestmark = pytest.mark.tutorial


def check_as_a_person_would(address):
    def ask(name, body=None):
        with urlopen(f"{address.partition('?')[0]}api/{name}", body and json.dumps(body).encode(), PATIENCE_S) as reply:
            return reply.read()

    store = json.loads(ask("about"))["store"]
    answers = []
    for question in json.loads(ask(f"questions?store={store}")):
        jpeg = np.frombuffer(ask(f"jpeg?store={store}&key={question['key']}"), np.uint8)
        is_bright = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE).mean() > 100
        answers.append({"key": question["key"], "classes": {"light": "bright" if is_bright else "dim"}})
    ask(f"answer?store={store}", {"given_at": 1, "pictures": answers})


def test_a_newcomer_gets_from_a_clip_to_a_taught_attribute_on_a_running_daemon(tmp_path, default_port):
    """The rendered drive is the reader's clip."""
    write_clip(tmp_path / "drive.mp4", [rendered_drive.render(step / 10) for step in range(120)], fps=2)
    (tmp_path / "words.toml").write_text(*blocks("docs/tutorial.md", "toml"))
    lines = "".join(blocks("docs/tutorial.md", "sh")).splitlines()
    classify, ask, console, train, run, load, watch = [[sys.executable, "-m", *shlex.split(line)] for line in lines]
    started = []

    def start(command):
        started.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return started[-1].stdout

    try:
        for command in (classify, ask):
            subprocess.run(command, cwd=tmp_path, check=True)
        assert (tmp_path / "drive.png").exists()
        check_as_a_person_would(start(console).readline().split()[-1])
        subprocess.run(train, cwd=tmp_path, check=True)
        start(run)
        until(lambda: (tmp_path / "vehicle/state.json").exists())
        subprocess.run(load, cwd=tmp_path, check=True)
        shown, seen = start(watch), set()
        until(lambda: seen.update(shown.readline().split()) or {"light=bright", "light=dim"} <= seen)
    finally:
        for process in started:
            process.kill()
            process.communicate()


def test_the_examples_in_the_readme_and_on_subscribing_run(tmp_path, default_port):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("roadscene")]
    (run, watch, *rest) = [[sys.executable, "-m", *shlex.split(line, comments=True)] for line in lines]
    with subprocess.Popen(run, cwd=tmp_path) as daemon:
        try:
            with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as watching:
                first = watching.stdout.readline()
                watching.kill()
            assert "weather=" in first and until(lambda: is_running(default_state()))
            scripts = [
                [sys.executable, "-c", code] for p in ("README.md", "docs/subscribe.md") for code in blocks(p, "python")
            ]
            assert len(rest) >= 3 and len(scripts) >= 3
            for command in (*rest, *scripts):
                assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() not in ("", "stale")
        finally:
            daemon.terminate()
