#!/bin/sh
# Installs the service in a Debian container that a real systemd boots, hangs the daemon, and waits for the watchdog.
# The container has no network. Needs root, `make test` to have run, mmdebstrap and systemd-container.
set -eu
cd "$(dirname "$0")/.."
root=$(mktemp -d)
container=
trap '[ -z "$container" ] || { kill $container; wait $container || true; }; rm -rf "$root"' EXIT

mmdebstrap --quiet --variant=minbase --include=systemd,dbus,procps,python3-venv,python3-opencv bookworm "$root"
chmod 755 "$root"
mkdir "$root/opt/checkout"
git ls-files --cached --others --exclude-standard | tar --create --files-from - | tar --extract --directory "$root/opt/checkout"
numpy=$(chroot "$root" python3 -c 'import numpy; print(numpy.__version__)')
download=".venv/bin/pip download --quiet --dest $root/opt/wheels"
$download "$root/opt/checkout[jetson]" "numpy==$numpy" onnxruntime setuptools
$download --no-deps timm
.venv/bin/roadscene export starter --out "$root/opt/bundle"
chmod -R a+rX "$root/opt"

systemd-nspawn --quiet --boot --directory "$root" --private-network --register=no --keep-unit --console=passive >/dev/null 2>&1 &
container=$!
inside() { nsenter --all --target "$(pgrep --parent $container --exact systemd)" env -i PATH=/usr/sbin:/usr/bin "$@"; }
eventually() {
    for _ in $(seq 120); do "$@" >/dev/null 2>&1 && return; sleep 1; done
    inside journalctl --unit roadscene --no-pager
    echo "failed: $*" >&2
    exit 1
}
main_process() { inside systemctl show --property MainPID --value roadscene; }
labels_come() { inside setpriv --reuid nobody timeout 5 /opt/roadscene/bin/roadscene watch --json | grep -q '"valid":true'; }

eventually inside systemctl is-active multi-user.target
inside PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/wheels python3 /opt/checkout/scripts/install_jetson.py --service
printf 'sources = ["rendered:", "rear=/dev/video0"]\nloop = true\nmodel = "/opt/bundle"\n' > "$root/etc/roadscene/daemon.toml"
inside systemctl restart roadscene
eventually labels_come
echo "passed: the service labels, as $(inside ps --no-headers -o user,supgrp:40 --pid "$(main_process)")"

hung=$(main_process)
sleep 20
[ "$(main_process)" = "$hung" ]
echo "passed: the watchdog leaves a sound daemon alone"

inside kill -STOP "$hung"
restarted() { [ "$(main_process)" != "$hung" ] && labels_come; }
eventually restarted
inside journalctl --unit roadscene --no-pager --output cat | grep 'Watchdog timeout'
echo "passed: the watchdog replaced the hung daemon, and labels came again"

inside systemctl stop roadscene
[ "$(inside systemctl show --property Result --value roadscene)" = success ]
echo "passed: it stops cleanly"
