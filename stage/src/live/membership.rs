//! [`Membership`]: how one copy of a stage joins the groups of its partitions, and what it tells the
//! operator once for all of them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tidings_client::{
    Client, Error, Event, Order, PartitionName, Priority, Sample, Subscribe, Subscription,
    Timestamp,
};

use crate::plan::{Log, Plan};
use crate::samples::PROGRESS_ATTRIBUTE;

/// This is high enough never to pause delivery, since the engine bounds its own inputs.
const MAX_UNACKNOWLEDGED: usize = 1 << 20;

/// The options of a stage's subscription, besides its patterns.
pub struct Source {
    /// A content filter that inputs must pass.
    pub filter: Option<String>,
    /// The time to start from if the stage's name is new, and what to tell the operator if it is
    /// not.
    pub since: Option<(Timestamp, String)>,
    /// Whether to change the patterns, filter or order of an existing stage if they differ.
    pub update: bool,
}

/// What the partitions of one copy have in common.
pub struct Membership {
    client: Client,
    plan: Plan,
    source: Source,
    has_warned_of_priority: AtomicBool,
    /// The last notice about the connection or a lane, and the partition that had it first.
    last_notice: Mutex<(String, u32)>,
}

impl Membership {
    pub fn new(client: Client, plan: Plan, source: Source) -> Self {
        Self {
            client,
            plan,
            source,
            has_warned_of_priority: AtomicBool::new(false),
            last_notice: Mutex::default(),
        }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The plan of one partition's engine, whose messages name the partition if there are several.
    pub fn plan_of(&self, partition: u32) -> Plan {
        let mut plan = Plan { partition, ..self.plan.clone() };
        if plan.partitions > 1 {
            let log = plan.log;
            plan.log = Log::new(move |message| log(&format!("partition {partition}: {message}")));
        }
        plan
    }

    pub fn group_name(&self, partition: u32) -> String {
        PartitionName::new(&self.plan.name, partition, self.plan.partitions).to_string()
    }

    /// The request to join a partition's group.
    ///
    /// Partition 0 reads every input, and its engine skips those of the others. So its subscription is
    /// the same whatever the key and the partitions, and its cursor is a start for any new partition.
    pub fn request(&self, partition: u32) -> Subscribe<'_> {
        let Self { client, plan, source, .. } = self;
        let mut request = client.subscribe(&plan.patterns[0]);
        for pattern in &plan.patterns[1..] {
            request = request.pattern(pattern);
        }
        if let Some(key) = &plan.key
            && partition > 0
            && !plan.reads_all_partitions()
        {
            request =
                request.filter(format!("partition({key}, {}) = {partition}", plan.partitions));
        }
        match &source.filter {
            Some(filter) if plan.upstreams.is_empty() => request = request.filter(filter),
            Some(filter) => {
                request =
                    request.filter(format!("`{PROGRESS_ATTRIBUTE}` IS NOT NULL OR ({filter})"));
            }
            None => {}
        }
        if let Some((since, _)) = source.since
            && partition == 0
        {
            request = request.since(since);
        }
        if plan.needs_total_order() {
            request = request.order(Order::Total);
        }
        if source.update {
            request = request.update();
        }
        request.standby(self.group_name(partition)).max_unacked(MAX_UNACKNOWLEDGED)
    }

    /// Tells the operator that the stage reads its inputs. `first` is the membership of partition 0.
    pub fn report_subscribed(&self, first: &Subscription) {
        if let Some((_, message_if_resumed)) = &self.source.since
            && first.is_resumed()
        {
            (self.plan.log)(message_if_resumed);
        }
        (self.plan.log)(&format!("subscribed to {}", self.plan.patterns.join(" ")));
    }

    /// Logs an event that every partition gets, such as a failover, unless another just has.
    pub fn report_common(&self, partition: u32, event: &Event) {
        let notice = event.to_string();
        let mut last = self.last_notice.lock().expect("nothing panics under this lock");
        if last.0 != notice || last.1 == partition {
            (self.plan.log)(&notice);
            *last = (notice, partition);
        }
    }

    /// Tells the operator, once, if an input's outputs cannot inherit its priority.
    pub fn warn_if_priority_is_limited(&self, input: &Sample) {
        if input.priority() > Priority::NORMAL
            && !self.has_warned_of_priority.load(Ordering::Relaxed)
            && let Some(limit) = self.client.priority_limit()
            && limit < input.priority()
            && !self.has_warned_of_priority.swap(true, Ordering::Relaxed)
        {
            (self.plan.log)(&format!(
                "the user may not publish above priority {limit}, so outputs of more urgent inputs have that"
            ));
        }
    }

    /// Adds to the fencing of a partition what it means for the copy.
    pub fn explain(&self, error: Error) -> Error {
        let Error::Fenced(cause) = error else { return error };
        Error::Fenced(if self.plan.partitions > 1 {
            format!(
                "the stage {:?} has been reset, changed or deleted, so this copy stops; start it again to go on ({cause})",
                self.plan.name
            )
        } else {
            format!("{cause}, so this copy stops; after a reset or a seek, start it again")
        })
    }
}

/// The subscription's next event. Its end is an error, since a stage reads for ever. It is safe to
/// cancel.
pub async fn next_event(inputs: &mut Subscription) -> Result<Event, Error> {
    inputs.next().await.unwrap_or_else(|| Err(Error::Failed("the subscription has ended".into())))
}
