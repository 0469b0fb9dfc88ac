#!/usr/bin/env bash
# Lints the Python, and drives the broker with mosquitto_pub, mosquitto_sub, paho-mqtt and Chromium.
# It installs the Python packages under target/. Its arguments go to pytest.
#
# Needs python3 with venv, mosquitto-clients and chromium.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=${CARGO_TARGET_DIR:-target}/python/bin
[[ -x $python/pip ]] || python3 -m venv "${python%/bin}"
"$python/pip" install --quiet --disable-pip-version-check -r tests/clients/requirements.txt
"$python/ruff" format --check
"$python/ruff" check
"$python/mypy"
# This builds the binary with the features that the Rust tests give it, so nothing compiles twice.
cargo test --workspace --no-run --quiet
TIDINGS=${CARGO_TARGET_DIR:-target}/debug/tidings "$python/pytest" "$@"
