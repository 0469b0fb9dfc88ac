#!/usr/bin/env bash
# Cargo calls this in place of rustc for our own crates, so that libFuzzer sees which of their branches are taken.
exec "$@" -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=3 \
    -C llvm-args=-sanitizer-coverage-inline-8bit-counters -C llvm-args=-sanitizer-coverage-pc-table \
    -C llvm-args=-sanitizer-coverage-trace-compares
