"""The node on the real rclpy, against another maker's DDS, in a network namespace that has only loopback."""

import json
import os
import subprocess

import cv2
import pytest
from support import ROOT, WITHOUT_GPU, only_loopback, picture

STACK = ROOT / "build/ros-stack"
PROFILE = """<dds xmlns="http://www.eprosima.com"><profiles>
<participant profile_name="peer" is_default_profile="true"><rtps><propertiesPolicy><properties>
<property><name>fastdds.type_propagation</name><value>disabled</value></property>
</properties></propertiesPolicy></rtps></participant>
</profiles></dds>"""

pytestmark = pytest.mark.ros


def test_the_node_labels_topics_with_their_own_headers_and_takes_commands(bundle, start):
    if not (STACK / "made-by").exists():
        pytest.skip("it needs the environment that .ci/ros-stack makes")
    for road in ("red", "blue"):
        for seed in range(8):
            cv2.imwrite(str(start.folder / f"{road}{seed}.png"), picture(road, seed=seed))
    (start.folder / "fastdds.xml").write_text(PROFILE)
    settings = {"PYTHONPATH": ROOT / "ros", "AMENT_PREFIX_PATH": STACK, "ROS_HOME": start.folder}
    settings["FASTDDS_DEFAULT_PROFILES_FILE"] = start.folder / "fastdds.xml"
    peer = [STACK / "bin/python", ROOT / "tests/ros/peer.py", bundle, start.folder]
    done = subprocess.run(
        only_loopback(*peer),
        env=os.environ | WITHOUT_GPU | settings,
        cwd=start.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["front"] == ["red", "front_lens", 1_700_000_000] and seen["back"] == [
        "blue",
        "rear_lens",
        1_700_000_000,
    ]
    assert seen["zeromq"] == ["red", 1_700_000_000]
    assert seen["label"][0] and not seen["bad label"][0] and "unknown road class 'pink'" in seen["bad label"][1]
    assert seen["park"][0] and seen["update"][1].startswith("skipped: too little evidence")
    assert not seen["rollback"][0] and "nothing to roll back" in seen["rollback"][1]
    assert "'16UC1' is no picture" in seen["diagnostics"]["roadscene: camera front"]
    assert seen["diagnostics"]["roadscene: camera back"] == "ok" and seen["exit"] == 0
