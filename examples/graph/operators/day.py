"""An operator on windows: it reads one day's earthquakes as a list, and writes their sums."""

import json
import sys
from typing import TypedDict


class Quake(TypedDict):
    time: str
    joules: float


def summary(quakes: list[Quake]) -> dict[str, object]:
    terajoules = sum(quake["joules"] for quake in quakes) / 1e12
    return {"day": quakes[0]["time"][:10], "quakes": len(quakes), "terajoules": round(terajoules)}


for line in sys.stdin:
    print(json.dumps(summary(json.loads(line))), flush=True)
