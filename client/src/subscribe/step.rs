//! [`Step`]: publishing outputs, saving state and advancing a cursor, all in one atomic commit.

use tidings_client_core::{StepDraft, StepOutput};
use tidings_protocol::wire;

use crate::{Attributes, Priority, Reliability, Sample, Timestamp};

/// The QoS of one output of a [`Step`]. Start from the default, or from [`of`](Self::of) an input, and
/// set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputQos {
    /// It is lowered to the user's [limit](crate::Client::priority_limit).
    pub priority: Priority,
    /// The cluster time after which the output is not delivered.
    pub expiry: Option<Timestamp>,
    /// The default is exactly once. A best-effort output is no part of the step's entry: it is sent
    /// once the step is stored, so it comes at most once.
    pub reliability: Reliability,
    /// Whether the output becomes its topic's retained value. An empty payload then clears that.
    pub retain: bool,
}

impl Default for OutputQos {
    fn default() -> Self {
        let flow = wire::Step::FLOW;
        Self { priority: flow.priority, expiry: None, reliability: flow.reliability, retain: false }
    }
}

impl OutputQos {
    /// The priority of an input, and what is left of its lifespan.
    pub fn of(input: &Sample) -> Self {
        Self { priority: input.priority(), expiry: input.expiry(), ..Self::default() }
    }
}

/// The result of processing some samples: their acknowledgements, their outputs and a new state.
///
/// [`Subscription::commit`](crate::Subscription::commit) stores all of a step or none of it, so
/// each input yields its outputs exactly once.
///
/// ```no_run
/// # use tidings_client::{Attributes, Client, Error, Event, Step};
/// # async fn example(client: Client) -> Result<(), Error> {
/// let mut words = client.subscribe("words").durable("shouter").await?;
/// while let Some(event) = words.next().await {
///     if let Event::Sample(word) = event? {
///         let mut step = Step::default();
///         step.publish("shouts", word.payload().to_ascii_uppercase(), Attributes::default());
///         step.ack(word);
///         words.commit(&step).await?;
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Step {
    draft: StepDraft,
}

impl Step {
    /// The most outputs and changed keys that a step may have together.
    pub const MAX_RECORDS: usize = wire::ChangedKeys::MAX_RECORDS as usize;
    /// The most bytes in a key.
    pub const MAX_KEY_BYTES: usize = wire::ChangedKeys::MAX_KEY_BYTES;

    /// How many bytes a key with a value of this size takes in a step of the durable subscription or
    /// group `name`. A step's keys, outputs and state together may take one and a half times
    /// `limits.payload-bytes`.
    pub fn key_bytes(name: &str, key: &str, value_bytes: usize) -> usize {
        wire::ChangedKeys::stored_bytes(name, key, value_bytes)
    }

    pub(super) fn draft(&self) -> &StepDraft {
        &self.draft
    }

    /// Marks an input as executed.
    pub fn ack(&mut self, sample: Sample) {
        self.draft.done.push(sample.into());
    }

    /// Adds an output. It has the default QoS, unless a [rule](crate::QosRule) says otherwise. An
    /// output that a rule makes best-effort is sent once the step is stored.
    pub fn publish(
        &mut self,
        topic: impl Into<String>,
        payload: impl Into<Vec<u8>>,
        attributes: Attributes,
    ) {
        self.draft.outputs.push(StepOutput::new(topic.into(), attributes, payload.into()));
    }

    /// Adds an output that has the priority of an input, and what is left of its lifespan. Rules
    /// apply to it too.
    pub fn publish_from(
        &mut self,
        input: &Sample,
        topic: impl Into<String>,
        payload: impl Into<Vec<u8>>,
        attributes: Attributes,
    ) {
        self.publish_as(topic, payload, attributes, OutputQos::of(input));
    }

    /// Adds an output with a priority of its own, which is lowered to the user's
    /// [limit](crate::Client::priority_limit). If there is an `expiry`, the output is not delivered
    /// after that cluster time. Rules apply to it too.
    pub fn publish_with(
        &mut self,
        topic: impl Into<String>,
        payload: impl Into<Vec<u8>>,
        attributes: Attributes,
        priority: Priority,
        expiry: Option<Timestamp>,
    ) {
        let qos = OutputQos { priority, expiry, ..OutputQos::default() };
        self.publish_as(topic, payload, attributes, qos);
    }

    /// Adds an output with any QoS. Rules apply to it too.
    ///
    /// ```
    /// # use tidings_client::*; let mut step = Step::default();
    /// let mut qos = OutputQos::default();
    /// qos.retain = true;
    /// step.publish_as("totals/acme", "17", Attributes::default(), qos);
    /// ```
    pub fn publish_as(
        &mut self,
        topic: impl Into<String>,
        payload: impl Into<Vec<u8>>,
        attributes: Attributes,
        qos: OutputQos,
    ) {
        let mut output = StepOutput::new(topic.into(), attributes, payload.into());
        output.expiry = qos.expiry;
        output.flow.priority = qos.priority;
        output.set_reliability(qos.reliability);
        output.is_retained = qos.retain;
        self.draft.outputs.push(output);
    }

    /// Gives a key a new value, which may be empty. A key is any text of up to
    /// [`MAX_KEY_BYTES`](Self::MAX_KEY_BYTES). Of several changes to one key, the last counts.
    ///
    /// A step stores only the keys that it changes, so all keys together can be far larger than a
    /// sample. Members read them through [`Subscription::keyed_state`](crate::Subscription::keyed_state).
    ///
    /// ```
    /// # use tidings_client::*; let mut step = Step::default();
    /// step.set_key("acme", "17");
    /// step.remove_key("initech");
    /// ```
    pub fn set_key(&mut self, key: impl Into<String>, value: impl Into<Vec<u8>>) {
        self.draft.keys.push((key.into(), Some(value.into())));
    }

    /// Removes a key, if it exists.
    pub fn remove_key(&mut self, key: impl Into<String>) {
        self.draft.keys.push((key.into(), None));
    }

    /// Replaces what the next holder gets from [`Subscription::state`](crate::Subscription::state).
    pub fn save(&mut self, state: impl Into<Vec<u8>>) {
        self.draft.state = Some(state.into().into());
    }

    /// Shows the durable subscription or group to operators as a stage. `path` names the program that
    /// it now runs, such as `main` or `fallback-1`, and `workers` is the number of that program's
    /// processes.
    pub fn report(&mut self, path: impl Into<String>, workers: u32) {
        self.draft.activity = Some((path.into(), workers));
    }

    /// Like [`report`](Self::report), and also shows how many keys the stage has.
    pub fn report_with_keys(&mut self, path: &str, workers: u32, keys: u64) {
        self.report(wire::Activity::path_with_keys(path, keys), workers);
    }
}
