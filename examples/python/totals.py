"""A stage with state: the energy so far of each seismic network.

Run `tidings dev`, and then each of these in a terminal of its own:

    tidings run energy --in 'quakes/#' --out energy -- python3 examples/python/energy.py
    tidings run totals --in energy --out totals --protocol json --checkpoint-every 200ms \\
        -- python3 examples/python/totals.py
    tidings sub totals
    tidings pub 'quakes/{net}' --lines --rate 100 < data/quakes.jsonl
"""

import json
import sys

totals: dict[str, float] = {}

for line in sys.stdin:
    message = json.loads(line)
    answer: object = []
    if message.get("request") == "checkpoint":
        answer = totals
    elif message.get("request") == "restore":
        totals = message["state"]
    else:
        quake = json.loads(message["payload"])
        net = quake["net"]
        totals[net] = totals.get(net, 0) + quake["joules"]
        answer = [{"payload": {"net": net, "joules": totals[net]}}]
    print(json.dumps(answer), flush=True)
