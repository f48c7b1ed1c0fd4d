#!/bin/sh
# with_daemon.sh ROADSCENE TEST: runs TEST ENDPOINT STATE PID against a daemon on the rendered drive.
set -eu
folder=$(mktemp -d)
"$1" run --source rendered: --loop --state "$folder/state" --publish "ipc://$folder/labels" &
daemon=$!
trap 'kill -KILL $daemon; wait; rm -rf "$folder"' EXIT
"$2" "ipc://$folder/labels" "$folder/state" $daemon
