"""A stage with no state: it reads an earthquake, and writes the energy that it released.

It knows nothing of Tidings. See totals.py for how to run it.
"""

import json
import sys

for line in sys.stdin:
    quake = json.loads(line)
    if quake["type"] == "earthquake":
        # The Gutenberg-Richter relation.
        joules = 10 ** (1.5 * quake["mag"] + 4.8)
        print(json.dumps({"net": quake["net"], "joules": joules}), flush=True)
    else:
        print(flush=True)
