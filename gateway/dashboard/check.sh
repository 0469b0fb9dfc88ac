#!/usr/bin/env bash
# Lints and type-checks the dashboard, which is served just as it is written. Needs npx.
# Its arguments go to Biome, so --write formats.
set -euo pipefail
cd "$(dirname "$0")"

npx --yes @biomejs/biome@2.3.8 check --error-on-warnings "$@" .
npx --yes --package typescript@5.9.3 tsc --project jsconfig.json
