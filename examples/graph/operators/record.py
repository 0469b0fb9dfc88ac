"""An operator with state for each key: it passes on each earthquake that sets a record.

Tidings keeps the state, which is the key's record so far, and gives it with each input.
"""

import json
import sys
from typing import TypedDict


class Input(TypedDict):
    payload: str
    state: float | None


def answer(message: Input, least: float) -> dict[str, object]:
    quake, record = json.loads(message["payload"]), message["state"]
    if quake["mag"] < least or (record is not None and quake["mag"] <= record):
        return {"outputs": []}
    output = {name: quake[name] for name in ["net", "mag", "place"]}
    return {"outputs": [{"payload": output}], "state": quake["mag"]}


for line in sys.stdin:
    print(json.dumps(answer(json.loads(line), float(sys.argv[1]))), flush=True)
