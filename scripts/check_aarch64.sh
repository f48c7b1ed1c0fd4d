#!/bin/sh
# Runs the daemon as a Jetson's processor would: Python 3.10 and the `jetson` extra for aarch64, under qemu-user.
# Each CPU back end labels the rendered drive's first and last picture, for a subscriber on this machine.
# Needs `make test` to have run, micromamba and qemu-user-static.
set -eu
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --quiet --yes --prefix "$work/arm" --platform linux-aarch64 --channel conda-forge \
    python=3.10 sysroot_linux-aarch64=2.34 libstdcxx
# OpenCV stands for JetPack's, and ONNX Runtime is what the installer adds.
.venv/bin/uv pip install --quiet --target "$work/arm/lib/python3.10/site-packages" \
    --python-version 3.10 --python-platform aarch64-manylinux_2_34 '.[jetson]' 'opencv-python-headless==4.8.*' onnxruntime

# An Orin's cores are Cortex-A78AE; the A76 is the nearest that QEMU 7 has. Child processes start through this file too.
cat > "$work/arm/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu cortex-a76 -L "$work/arm/aarch64-conda-linux-gnu/sysroot" -0 "\$0" "$work/arm/bin/python3.10" "\$@"
END
chmod +x "$work/arm/bin/emulated"

.venv/bin/roadscene export starter --out "$work/bundle"
XDG_CACHE_HOME="$work/cache" .venv/bin/python - "$work" <<'END'
import subprocess
import sys

import cv2

from roadscene.models import drive
from roadscene.runtime.client import Control, Subscriber

work = sys.argv[1]
python = f"{work}/arm/bin/emulated"
subprocess.run([python, "-c", "import platform; print(platform.machine(), platform.python_version())"], check=True)
cv2.imwrite(f"{work}/daytime.png", drive.render(0))
cv2.imwrite(f"{work}/night.png", drive.render(drive.DURATION_S))

for backend in ("onnxruntime_cpu", "openvino"):
    state, endpoint = f"{work}/{backend}", f"ipc://{work}/{backend}.sock"
    command = [python, "-m", "roadscene", "run", "--model", "bundle", "--backend", backend, "--state", state]
    command += ["--source", "daytime=daytime.png", "--source", "night=night.png", "--loop", "--publish", endpoint]
    with subprocess.Popen(command, cwd=work) as daemon, Subscriber(endpoint, ["time_of_day"]) as subscriber:
        try:
            labels = {}
            while len(labels) < 2:
                assert daemon.poll() is None, "the daemon ended"
                if scene := subscriber.receive(1):
                    labels[scene.camera] = scene.label
            assert labels == {"daytime": "daytime", "night": "night"}, labels
            control = Control(state, timeout_s=120)
            assert control.label({"weather": "clear"}, origin="check", last_s=600).frames
            status = control.status()
            assert not status.troubles, status.troubles
            print(f"passed: {status.backend} ({status.precision}) gave {labels}")
        finally:
            daemon.kill()
END
