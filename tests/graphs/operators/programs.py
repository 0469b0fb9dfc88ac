"""The programs of the tests' operators. The first argument names the function to run.

Each program adds the inputs that it begins to a file in HOME that has its stage's name.
"""

import json
import os
import sys
import time
from datetime import datetime
from pathlib import Path

HOME = Path(os.environ["HOME"])


def flatten(line):
    quake = json.loads(line)
    fields = {name: quake[name] for name in ["id", "net", "time", "sig"]}
    return json.dumps({**fields, "band": int(quake["geo"]["depth"] > 10) + int(quake["mag"] >= 2)})


def summarise(line):
    window = json.loads(line)
    quakes = json.loads(window["payload"])
    summary = {
        "key": window["key"],
        "start": int(datetime.fromisoformat(window["window"]["start"]).timestamp()),
        "sig": sum(quake["sig"] for quake in quakes),
        "ids": " ".join(quake["id"] for quake in quakes),
    }
    return json.dumps([{"payload": summary}])


def accumulate(line):
    message = json.loads(line)
    window = json.loads(message["payload"])
    total = (message["state"] or 0) + window["sig"]
    output = {"key": message["key"], "start": window["start"], "total": total}
    return json.dumps({"outputs": [{"payload": output}], "state": total})


def count(line):
    total = (json.loads(line)["state"] or 0) + 1
    return json.dumps({"outputs": [{"payload": total}], "state": total})


def work(line):
    time.sleep(float(sys.argv[2]))
    return line


def hold(line):
    """Answers a number below 100 only once the file `release` is in HOME."""
    while int(line) < 100 and not (HOME / "release").exists():
        time.sleep(0.01)
    return line


program = globals()[sys.argv[1]]
with (HOME / os.environ["TIDINGS_STAGE"]).open("a") as begun:
    for line in sys.stdin:
        print(line, end="", file=begun, flush=True)
        print(program(line.strip()), flush=True)
