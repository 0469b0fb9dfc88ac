"""MQTT, with mosquitto_pub and mosquitto_sub as the clients."""

import re
import subprocess
import tomllib

import pytest
from conftest import TIDINGS, port


def mosquitto(tool, address, *flags, feed="", check=True):
    command = [f"mosquitto_{tool}", "-h", "127.0.0.1", "-p", str(port(address)), *flags]
    return subprocess.run(
        command, input=feed, text=True, capture_output=True, check=check, timeout=60
    )


@pytest.mark.parametrize("version", ["31", "311", "5"])
@pytest.mark.parametrize("qos", ["1", "2"])
def test_a_persistent_session_finds_its_queue_on_another_broker(cluster, version, qos):
    nodes, lines = cluster.dev(3), "".join(f"{n}\n" for n in range(500))
    common = ["-V", version, "-q", qos]
    session = [*common, "-c", "-i", "reader", "-t", "a/#"]
    mosquitto("sub", nodes[0]["mqtt"], *session, "-E")
    mosquitto("pub", nodes[1]["mqtt"], *common, "-t", "a/b", "-l", feed=lines)
    assert mosquitto("sub", nodes[2]["mqtt"], *session, "-C", "500").stdout == lines


def test_retained_values_pass_between_mqtt_and_the_command_line(cluster):
    address = cluster.dev(1)[0]["mqtt"]
    mosquitto("pub", address, "-t", "state/door", "-m", "open", "-r")
    cluster.run("pub", "state/light", "on", "--retain")
    got = mosquitto("sub", address, "-t", "state/+", "-C", "2", "-F", "%t %p %r").stdout
    assert sorted(got.splitlines()) == ["state/door open 1", "state/light on 1"]
    assert cluster.run("sub", "state/door", "--last", "1", "--until", "now") == "open\n"


def test_user_properties_ask_for_a_filter_and_a_replay(cluster):
    address = cluster.dev(1)[0]["mqtt"]
    cluster.run("pub", "q", "--lines", feed='{"mag": 2}\n{"mag": 6}\n')
    wanted = [("tidings-filter", "mag > 5"), ("tidings-since", "10m")]
    flags = [flag for pair in wanted for flag in ["-D", "subscribe", "user-property", *pair]]
    assert mosquitto("sub", address, "-t", "q", "-C", "1", *flags).stdout == '{"mag": 6}\n'


def test_a_channel_works_in_the_older_version_too(cluster):
    address = cluster.dev(1)[0]["mqtt"]
    cluster.run("channel", "create", "big", "q/:net", "--filter", "mag >= :least")
    session = ["-V", "311", "-q", "1", "-c", "-i", "pager", "-t", "$channel/big/ak/5"]
    mosquitto("sub", address, *session, "-E")
    cluster.run("pub", "q/ak", "--lines", feed='{"mag": 2}\n{"mag": 6}\n')
    assert mosquitto("sub", address, *session, "-C", "1", "-v").stdout == 'q/ak {"mag": 6}\n'


def test_over_tls_a_plain_node_takes_only_a_certificate_of_its_cluster(cluster):
    home, any_port = cluster.home, "127.0.0.1:0"
    command = [TIDINGS, "serve", "--dir", home, "--listen", any_port, "--mqtt-tls", any_port]
    address = re.search(r"mqtt-tls on ([\d.:]+)", cluster.start(command, "is listening")[1])[1]
    for part, text in tomllib.loads((home / "context.toml").read_text())["credential"].items():
        (home / part).write_text(text)
    message = ["--cafile", home / "authority.pem", "-t", "t", "-q", "2", "-m"]
    assert "not authorised" in mosquitto("pub", address, *message, "no", check=False).stderr
    mosquitto(
        "pub", address, *message, "yes", "--cert", home / "certificate", "--key", home / "key"
    )
    assert cluster.run("sub", "t", "--since", "start", "--until", "now") == "yes\n"


@pytest.mark.parametrize("version", ["311", "5"])
def test_a_delayed_message_arrives_at_each_qos(cluster, version):
    address = cluster.dev(1)[0]["mqtt"]
    session = ["-V", version, "-q", "1", "-c", "-i", "reader", "-t", "a/#"]
    mosquitto("sub", address, *session, "-E")
    for qos in "012":
        publisher = ["-V", version, "-q", qos, "-c", "-i", "writer"]
        mosquitto("pub", address, *publisher, "-t", f"$delayed/1/a/{qos}", "-m", "x")
    got = mosquitto("sub", address, *session, "-C", "3", "-v").stdout
    assert sorted(got.splitlines()) == ["a/0 x", "a/1 x", "a/2 x"]


def test_the_older_version_is_disconnected_for_a_bad_delay(cluster):
    message = ["-V", "311", "-q", "1", "-t", "$delayed/soon/a", "-m", "x"]
    assert "lost" in mosquitto("pub", cluster.dev(1)[0]["mqtt"], *message, check=False).stderr
