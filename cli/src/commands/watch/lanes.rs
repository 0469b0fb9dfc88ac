//! `tidings lanes`: lists the lanes with their replicas, sizes and rates.

use bytesize::ByteSize;
use serde::Serialize;
use tidings_client::status::RaftGroupStatus;
use tidings_client::vitals::{LaneVitals, Overview};
use tidings_client::{Client, Timestamp};

use crate::connection::with_request_timeout;
use crate::failure::Outcome;
use crate::output::{or_dash, print_json, print_table, show_time};

/// Show each lane with its leader, replicas, size and rate
#[derive(clap::Args)]
pub struct Lanes {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

/// One lane's row, or its JSON object. The figures are the leader's, and `None` without a leader.
#[derive(Serialize)]
struct Lane {
    lane: usize,
    #[serde(flatten)]
    group: RaftGroupStatus,
    stored_bytes: Option<u64>,
    stored_per_second: Option<u64>,
    head: Option<String>,
}

/// The lane's figures as its leader reports them, or `None` if no node says that it leads the lane.
pub fn leader_view(overview: &Overview, lane: usize) -> Option<&LaneVitals> {
    overview.nodes.iter().find_map(|node| {
        node.vitals
            .as_ref()?
            .lanes
            .get(lane)
            .filter(|lane| lane.leader.as_ref() == Some(&node.name))
    })
}

impl Lanes {
    pub async fn run(self, client: &Client) -> Outcome {
        let (status, overview) = tokio::try_join!(
            with_request_timeout(client.status()),
            with_request_timeout(client.overview())
        )?;
        let lanes = status.lanes.into_iter().enumerate().map(|(lane, group)| {
            let vitals = leader_view(&overview, lane);
            Lane {
                lane,
                group,
                stored_bytes: vitals.map(|vitals| vitals.stored_bytes),
                stored_per_second: vitals.map(|vitals| vitals.stored_per_second),
                head: vitals
                    .map(|vitals| vitals.head)
                    .filter(|&head| head > Timestamp::START)
                    .map(show_time),
            }
        });
        let row = |Lane { lane, group, stored_bytes, stored_per_second, head }| {
            [
                lane.to_string(),
                or_dash(group.leader),
                group.replicas.join(" "),
                group.caught_up.join(" "),
                or_dash(stored_bytes.map(ByteSize)),
                or_dash(stored_per_second),
                or_dash(head),
            ]
        };
        let header =
            ["LANE", "LEADER", "REPLICAS", "CAUGHT UP", "STORED", "SAMPLES/S", "LAST WRITTEN"];
        if self.json {
            print_json(&Vec::from_iter(lanes))?;
        } else {
            print_table(header, lanes.map(row))?;
        }
        Ok(())
    }
}
