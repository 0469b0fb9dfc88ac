//! Which broker a client should use.

use tidings_protocol::BrokerInfo;

/// Ranks by zone, then by load. Equal brokers take turns, so a crowd that asks at once is spread.
#[derive(Debug, Default)]
pub struct Assignment {
    turn: usize,
}

impl Assignment {
    /// `live` pairs each broker with its number of clients.
    pub fn rank(
        &mut self,
        zone: Option<&str>,
        mut live: Vec<(&BrokerInfo, u32)>,
    ) -> Vec<BrokerInfo> {
        let first = self.turn % live.len().max(1);
        self.turn = first + 1;
        live.rotate_left(first);
        let is_far = |broker: &BrokerInfo| zone.is_some() && broker.zone.as_deref() != zone;
        live.sort_by_key(|&(broker, clients)| (is_far(broker), clients));
        live.into_iter().map(|(broker, _)| broker.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use tidings_protocol::NodeId;

    use super::*;

    fn broker(id: u32, zone: &str) -> BrokerInfo {
        let (name, release) = Default::default();
        let (address, zone) = (([127, 0, 0, 1], 1).into(), Some(zone.to_owned()));
        BrokerInfo { id: NodeId(id), name, address, zone, release, protocol: 1 }
    }

    fn ids(ranked: Vec<BrokerInfo>) -> Vec<u32> {
        ranked.iter().map(|broker| broker.id.0).collect()
    }

    #[test]
    fn zone_comes_before_load() {
        let (one, two, three) = (broker(1, "east"), broker(2, "west"), broker(3, "west"));
        let live = vec![(&one, 0), (&two, 9), (&three, 5)];
        assert_eq!(ids(Assignment::default().rank(Some("west"), live.clone())), [3, 2, 1]);
        assert_eq!(ids(Assignment::default().rank(None, live)), [1, 3, 2]);
    }

    #[test]
    fn equal_brokers_take_turns() {
        let (one, two, mut assignment) = (broker(1, "a"), broker(2, "a"), Assignment::default());
        let firsts = [(); 4].map(|()| ids(assignment.rank(None, vec![(&one, 3), (&two, 3)]))[0]);
        assert_eq!(firsts, [1, 2, 1, 2]);
    }
}
