//! The top-level messages between a client and a broker.
//!
//! `Publish`, `Write`, `Deliver` and `Skipped` travel on the stream of their priority, and the rest on the
//! control stream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    BrokerStatus, ControlRequest, ControlResponse, GroupRequest, GroupResponse, Hello, JoinRequest,
    Message, MqttSessionResponse, Notice, Outcome, Publish, RequestId, Stream, Subscribe,
    SubscriptionReport, Until, Welcome,
};
use crate::access::Grant;
use crate::described::{self, or_unknown};
use crate::keyed::{ReadId, ReadQuery, ReadResponse};
use crate::model::{Gap, Refusal, SkipReason};
use crate::{
    BrokerInfo, Flow, Mismatch, NodeId, PerPriority, Position, Priority, PublisherId, Rules, Run,
    SubscriptionId, Timestamp,
};

/// A message from a client to a broker. The responses named here are variants of [`ToClient`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToBroker {
    /// A client's first message. The broker responds with `Welcome`, or closes the link with a
    /// reason.
    Hello(#[serde(with = "described")] Box<Hello>),
    /// The first message of a node that asks to join. The broker sends a
    /// [`JoinResponse`](super::JoinResponse).
    Join(#[serde(with = "described")] Box<JoinRequest>),
    /// The client now uses this broker, rather than keeping it on standby.
    Attach,
    /// The client keeps this broker on standby for the given broker, and must be told promptly if
    /// that broker seems to have died.
    Watch(NodeId),
    /// Checks that the broker is alive, and asks for the time. The response is `Pong`.
    Ping,
    /// Asks the coordinator which brokers to use. The response is `Brokers`.
    Locate,
    /// Publishes a batch. The response is `Outcome` or `Resend`.
    Publish(Publish),
    /// Starts or changes a subscription. The response is `Subscribed` or `Ended`.
    Subscribe(Subscribe),
    /// Flow control: the application has taken samples, so the broker may send that many more bytes. A
    /// subscription's window is the most bytes that may be sent and not yet taken.
    Credit {
        /// The subscription.
        id: SubscriptionId,
        /// Each priority has a window of its own.
        priority: Priority,
        /// The freed bytes, as [`Run::cost`] counts them.
        bytes: u32,
    },
    /// Ends a subscription.
    Unsubscribe {
        /// The subscription.
        id: SubscriptionId,
    },
    /// A query or an administrative request. The response is `Response`.
    Request {
        /// Chosen by the client, and repeated in the response.
        id: RequestId,
        /// What the client asks for.
        #[serde(with = "or_unknown")]
        request: ControlRequest,
    },
    /// A request that the broker passes to a group coordinator. The response is `GroupResponse`.
    GroupRequest(Box<GroupRequest>),
    /// Ends an advertisement.
    Retract {
        /// The id of the request that made the advertisement.
        id: RequestId,
    },
    /// The client's response to `ReportSubscriptions`.
    SubscriptionReports {
        /// The id in that request.
        id: u64,
        /// The subscriptions that [`SubscriptionReport::select`] picked.
        #[serde(with = "described")]
        reports: Vec<SubscriptionReport>,
    },
    /// Sends a batch whose body holds [keyed writes](crate::keyed::Write) to their home lane. The
    /// sender needs a publisher id for each lane, with no holder. The response is `Outcome` or `Resend`.
    Write(Publish),
    /// Reads a key or a schedule, or lists them. The response is `Read`, unless the read is lost.
    Read {
        /// Chosen by the client, and repeated in the response.
        id: ReadId,
        /// What the client asks for.
        query: ReadQuery,
    },
    /// Asks for `Progress` until a confirmed subscription has been sent all that is stamped through
    /// `time`. Idle lanes commit marks to get there. This replaces the subscription's last such request.
    AwaitTime {
        /// The subscription.
        id: SubscriptionId,
        /// A cluster time, which may lie ahead.
        time: Timestamp,
    },
}

/// A message from a broker to a client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToClient {
    /// The client has signed in.
    Welcome(#[serde(with = "described")] Box<Welcome>),
    /// The response to `Ping`.
    Pong {
        /// How many clients are connected to the broker. Clients ping less often when there are
        /// many.
        client_count: u32,
        /// The cluster's time.
        time: Timestamp,
    },
    /// The live brokers, best first. The list also comes unasked when the members change.
    Brokers(#[serde(with = "described")] Vec<BrokerInfo>),
    /// Asks the client to move to the given broker, which has fewer clients or is in its zone.
    Move(#[serde(with = "described")] BrokerInfo),
    /// The broker's status, sent whenever it changes.
    BrokerStatus(#[serde(with = "described")] BrokerStatus),
    /// What became of a published batch.
    Outcome {
        /// The batch's publisher.
        publisher: PublisherId,
        /// The batch's flow.
        flow: Flow,
        /// The sequence number of the batch's first sample.
        sequence: u64,
        /// Whether the batch was stored.
        outcome: Outcome,
    },
    /// Asks a publisher to send again every batch that has no outcome.
    Resend {
        /// The publisher and the [attempt](Publish::attempt) of a batch that was turned away. `None`
        /// if the route to a lane's leader has changed, which concerns every publisher and every read.
        attempt: Option<(PublisherId, u32)>,
    },
    /// Confirms a subscription.
    Subscribed {
        /// The subscription.
        id: SubscriptionId,
        /// The requested start, resolved to a position. After a failover, the client gives the
        /// next broker this rather than what it first asked for.
        start: Position,
        /// The requested end, with `Until::Now` resolved to times. The next broker is given this too.
        until: Until,
        /// Under a latency budget, how long samples have lately taken to reach this broker.
        delay: Option<Duration>,
    },
    /// Samples for a subscription.
    Deliver {
        /// The subscription.
        id: SubscriptionId,
        /// The matching samples of one batch.
        run: Run,
    },
    /// Samples that matched and were not sent. The message counts as a run in `Progress`.
    Skipped {
        /// The subscription.
        id: SubscriptionId,
        /// The priority among whose runs the message counts.
        priority: Priority,
        /// Why the samples were not sent.
        reason: SkipReason,
        /// How many samples were skipped.
        count: u64,
    },
    /// History that the subscription asks for is gone. The message counts as a run in `Progress`,
    /// so that the client cannot pass the gap without hearing of it.
    HistoryGap {
        /// The subscription.
        id: SubscriptionId,
        /// The priority among whose runs the message counts.
        priority: Priority,
        /// The span, and why its samples may be missing.
        gap: Gap,
    },
    /// A message from a group coordinator.
    GroupResponse {
        /// The subscription that the [`GroupRequest`] named.
        id: SubscriptionId,
        /// The caller that the request named.
        caller: u64,
        /// What the group coordinator says.
        response: GroupResponse,
    },
    /// Reports how far the broker has sent a subscription's samples. The message may overtake those
    /// samples, so it holds only once the client has received all of `runs`.
    Progress {
        /// The subscription.
        id: SubscriptionId,
        /// Every track has been sent through this position.
        position: Position,
        /// How many runs of each priority were sent before this message.
        runs: PerPriority<u64>,
        /// Whether the subscription has reached its end, so that nothing more will come.
        complete: bool,
    },
    /// Something that a subscriber should know, after which the subscription goes on.
    Notice {
        /// The subscription.
        id: SubscriptionId,
        /// What has happened.
        notice: Notice,
    },
    /// The broker has refused or ended a subscription.
    Ended {
        /// The subscription.
        id: SubscriptionId,
        /// Why the subscription cannot go on.
        refusal: Refusal,
    },
    /// The response to a `Request`.
    Response {
        /// The id of that request.
        id: RequestId,
        /// The result, or why there is none.
        #[serde(with = "or_unknown")]
        response: Result<ControlResponse, Refusal>,
    },
    /// Tells a publisher that a subscription requests more than it offers.
    Mismatch(Mismatch),
    /// The QoS rules, sent whenever they change.
    Rules(#[serde(with = "described")] Rules),
    /// What the client's user may do, sent whenever that changes.
    Grant(#[serde(with = "described")] Arc<Grant>),
    /// The [roots](Welcome::authorities) to trust, sent whenever they change.
    Authorities(Arc<str>),
    /// Asks the client to report its subscriptions for an operator, in `SubscriptionReports`.
    ReportSubscriptions {
        /// Chosen by the broker, and repeated in the response.
        id: u64,
        /// The topic or pattern that the operator is interested in.
        topic: String,
    },
    /// A message for a gateway, from the leader of an MQTT session's home lane.
    MqttSession {
        /// The [holder](super::MqttSessionRequest::holder) that the message is for.
        holder: u64,
        /// What the lane's leader says.
        response: MqttSessionResponse,
    },
    /// The response to a `Read`.
    Read {
        /// The id of that read.
        id: ReadId,
        /// What was read, or why nothing was.
        response: ReadResponse,
    },
}

impl ToClient {
    /// The subscription that the message is for, if any.
    pub fn subscription(&self) -> Option<SubscriptionId> {
        match self {
            Self::Subscribed { id, .. }
            | Self::Deliver { id, .. }
            | Self::Skipped { id, .. }
            | Self::HistoryGap { id, .. }
            | Self::GroupResponse { id, .. }
            | Self::Progress { id, .. }
            | Self::Notice { id, .. }
            | Self::Ended { id, .. } => Some(*id),
            _ => None,
        }
    }

    /// The stream for a response that comes from a lane's leader or a group coordinator. A sample for a
    /// shared group's member travels at its own priority, a key's value at the normal priority, and all
    /// else on the control stream.
    pub fn stream(&self) -> Stream {
        match self {
            Self::GroupResponse { response: GroupResponse::Work { run, .. }, .. } => {
                Stream::Samples(run.batch.flow.priority)
            }
            Self::Read { .. } => Stream::Samples(Priority::NORMAL),
            _ => Stream::Control,
        }
    }
}

impl Message for ToBroker {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Publish(publish) | Self::Write(publish) = self {
            visit(&mut publish.batch.body);
        }
    }
}

impl Message for ToClient {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Deliver { run, .. }
        | Self::GroupResponse { response: GroupResponse::Work { run, .. }, .. } = self
        {
            visit(&mut run.batch.body);
        }
    }
}
