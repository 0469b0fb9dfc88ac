#!/usr/bin/env bash
# fuzz/run.sh frames|filters|cursors|segments|keyed|graphs|mqtt [SECONDS]
#
# Searches with libFuzzer, for ten minutes unless told otherwise. It needs a C++ compiler, and no nightly Rust.
# The corpus, and any input that fails, stay in target/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-target}
export TIDINGS_FUZZ=${1:?name a parser} TIDINGS_CORPUS=$target/fuzz/$1
RUSTC_WORKSPACE_WRAPPER=$PWD/fuzz/instrument.sh \
    cargo build --workspace --features libfuzzer --bin fuzz
mkdir -p "$TIDINGS_CORPUS"
exec "$target/debug/fuzz" "$TIDINGS_CORPUS" -artifact_prefix="$TIDINGS_CORPUS-" \
    -max_total_time="${2:-600}" -timeout=20 -rss_limit_mb=2048 -print_final_stats=1
