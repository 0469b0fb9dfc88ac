//! The operator's QoS rules, which the library applies as it publishes.

use std::time::Duration;

use tidings_protocol::topic::Pattern;
use tidings_protocol::{Flow, Limits, QosRule, Rules};

#[derive(Debug, Default)]
pub struct Rulebook {
    version: u64,
    rules: Vec<(Pattern, QosRule)>,
}

impl Rulebook {
    /// A broker that is behind has older rules, which are ignored.
    pub fn update(&mut self, Rules { version, list }: &Rules) {
        if *version > self.version {
            let parsed = |rule: &QosRule| {
                Some((Pattern::parse(&rule.pattern, &Limits::CEILING).ok()?, rule.clone()))
            };
            *self = Self { version: *version, rules: list.iter().filter_map(parsed).collect() };
        }
    }

    pub fn list(&self) -> Vec<QosRule> {
        self.rules.iter().map(|(_, rule)| rule.clone()).collect()
    }

    pub fn apply(&self, topic: &str, flow: &mut Flow, lifespan: &mut Option<Duration>) {
        let matching = self.rules.iter().filter(|(pattern, _)| pattern.matches(topic));
        matching.for_each(|(_, rule)| rule.apply(flow, lifespan));
    }
}
