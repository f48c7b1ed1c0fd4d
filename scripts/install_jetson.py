"""Installs roadscene on JetPack 6 or 7, beside the torch, NumPy, OpenCV and TensorRT that the machine has."""

import argparse
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
OLDEST_NUMPY = (1, 24)
TIMM = "timm>=1.0.15"

USER = "roadscene"
USUAL_FOLDER = "/opt/roadscene"
CONFIG = Path("/etc/roadscene/daemon.toml")
UNIT = Path("/etc/systemd/system/roadscene.service")


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def version_of(module: str, python: Path) -> str | None:
    """None where that Python cannot import it."""
    script = f"import {module}; print({module}.__version__)"
    asked = subprocess.run([python, "-c", script], capture_output=True, text=True)
    return asked.stdout.split()[-1] if asked.returncode == 0 else None


def numpy_requirement(found: str | None) -> str:
    """The machine's own where it will do. JetPack 6 comes with 1.21, so there the environment gets a later NumPy 1."""
    if found is None:
        return "numpy<2"
    release = tuple(int(number) for number in found.split(".")[:2])
    breaks_jetpack_6 = release >= (2, 0) and sys.version_info < (3, 11)
    return "numpy<2" if release < OLDEST_NUMPY or breaks_jetpack_6 else f"numpy=={found}"


def install(folder: Path, editable: bool, dev: bool) -> None:
    run(sys.executable, "-m", "venv", "--system-site-packages", folder)
    python = folder / "bin" / "python"
    pip_install = [python, "-m", "pip", "install", "--quiet"]
    run(*pip_install, "pip>=23")  # Ubuntu 22.04's builds this project wrongly
    wanted = [numpy_requirement(version_of("numpy", python))]
    if version_of("onnxruntime", python) is None:  # the CPU build would hide NVIDIA's onnxruntime-gpu
        wanted.append("onnxruntime>=1.20")
    project = f"{CHECKOUT}[jetson,dev]" if dev else f"{CHECKOUT}[jetson]"
    run(*pip_install, *wanted, *(["--editable"] if editable else []), project)
    run(*pip_install, "--no-deps", TIMM)
    report(python)


def report(python: Path) -> None:
    needed_for = {
        "cv2": "roadscene cannot read cameras without it; run `sudo apt install nvidia-jetpack`",
        "tensorrt": "the model will run on another back end; run `sudo apt install nvidia-jetpack`",
        "torch": "a bundle runs without it, but updates and the starter need NVIDIA's build for this JetPack",
        "torchvision": "updates and the starter need the build that goes with NVIDIA's torch",
    }
    for module, consequence in needed_for.items():
        print(f"{module}: {version_of(module, python) or f'missing: {consequence}'}")


def install_service(folder: Path) -> None:
    """An existing config is kept."""
    for group in ("video", "render"):
        run("groupadd", "--system", "--force", group)
    if USER not in (user.pw_name for user in pwd.getpwall()):
        run("useradd", "--system", "--user-group", "--shell", "/usr/sbin/nologin", USER)
    if not CONFIG.exists():
        run("install", "-D", "-m", "640", "-g", USER, CHECKOUT / "configs" / "daemon.toml", CONFIG)
    UNIT.write_text((CHECKOUT / "configs" / UNIT.name).read_text().replace(USUAL_FOLDER, str(folder)))
    run("systemctl", "daemon-reload")
    run("systemctl", "enable", USER)
    run("systemctl", "restart", "--no-block", USER)
    print(f"The service is starting. Its config is {CONFIG}, and its log is `journalctl -u {USER}`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=USUAL_FOLDER, help="the virtual environment to make")
    parser.add_argument("--service", action="store_true", help="also install and start the systemd unit")
    parser.add_argument("--editable", action="store_true", help="run the code in this checkout")
    parser.add_argument("--dev", action="store_true", help="also install what the tests need")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if options.service and (os.geteuid() != 0 or not shutil.which("systemctl")):
        sys.exit("error: --service needs systemd, and root; run it with sudo")
    if options.service and (folder.parts[1] in ("home", "root") or options.editable):
        sys.exit(f"error: the service cannot read home folders; install to {USUAL_FOLDER}, without --editable")
    os.umask(0o022)  # the service's user must be able to read what root installs
    try:
        install(folder, options.editable, options.dev)
        if options.service:
            install_service(folder)
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: `{' '.join(error.cmd)}` failed; its message is above")


if __name__ == "__main__":
    main()
