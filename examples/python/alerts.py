"""Publishes earthquakes over MQTT 5, then has the broker replay only the strong ones.

Run `tidings dev`, and then:

    pip install paho-mqtt
    python examples/python/alerts.py data/quakes.jsonl
"""

import argparse
import json
import queue
import uuid
from pathlib import Path

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

STRONG = 5.5


def properties(kind: int, **values: str) -> Properties:
    """User properties are how an MQTT client asks for what MQTT itself lacks."""
    result = Properties(kind)  # type: ignore[no-untyped-call]
    result.UserProperty = [(f"tidings-{name}", value) for name, value in values.items()]
    return result


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("quakes", type=Path, help="one JSON object on each line")
    parser.add_argument("--port", type=int, default=1883)
    arguments = parser.parse_args()
    lines = arguments.quakes.read_text(encoding="utf-8-sig").splitlines()
    quakes = [json.loads(line) for line in lines if line.strip()]

    inbox: queue.Queue[MQTTMessage] = queue.Queue()
    client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)
    client.on_message = lambda _client, _data, message: inbox.put(message)
    client.connect("127.0.0.1", arguments.port)
    client.loop_start()

    # History outlasts this program, so each run has topics of its own.
    prefix = f"example/{uuid.uuid4().hex}"
    strong = [quake for quake in quakes if quake["mag"] >= STRONG]
    receipts = [
        client.publish(
            f"{prefix}/{quake['net']}",
            json.dumps(quake),
            qos=2,
            properties=properties(PacketTypes.PUBLISH, priority="9" if quake in strong else "4"),
        )
        for quake in quakes
    ]
    for receipt in receipts:
        receipt.wait_for_publish()

    wanted = properties(PacketTypes.SUBSCRIBE, filter=f"mag >= {STRONG}", since="start")
    client.subscribe(f"{prefix}/#", qos=2, properties=wanted)
    for _ in strong:
        quake = json.loads(inbox.get(timeout=30).payload)
        print(f"M{quake['mag']} {json.dumps(quake['place'], ensure_ascii=False)}")
    client.disconnect()
    client.loop_stop()


if __name__ == "__main__":
    main()
