//! The scenarios of `sim/scenarios`, compiled in so that `tidings sim` can run them by name.

macro_rules! built_in {
    ($($name:literal),+) => {
        /// The name and text of each scenario that is built in.
        pub const BUILT_IN: &[(&str, &str)] =
            &[$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),+];
    };
}

built_in!(
    "steady",
    "broker-crash",
    "broker-freeze",
    "rolling-restart",
    "rolling-upgrade",
    "power-loss",
    "cluster-restarts",
    "failed-write",
    "zone-partition",
    "clock-step",
    "total-order",
    "damaged-disk",
    "full-disk",
    "worker-crash",
    "retry-backoff",
    "bucket-failover",
    "schedule-outage",
    "keyed-stage",
    "mqtt-sessions",
    "grow-and-shrink",
    "replace-node",
    "impostor",
    "new-addresses",
    "new-release",
    "udp-blocked",
    "link-cut",
    "coordinators-down",
    "fifty-brokers",
    "detection-timeout",
    "client-count",
    "failover-path"
);
