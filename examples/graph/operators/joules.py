"""An operator with no state: it reads an earthquake, and writes it with its energy."""

import json
import sys


def joules(magnitude: float) -> float:
    """The Gutenberg-Richter relation."""
    return 10 ** (1.5 * magnitude + 4.8)


for line in sys.stdin:
    quake = json.loads(line)
    fields = {name: quake[name] for name in ["time", "net", "mag", "place"]}
    print(json.dumps({**fields, "joules": joules(quake["mag"])}), flush=True)
