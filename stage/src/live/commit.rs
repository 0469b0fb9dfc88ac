//! [`Committer`]: turns what a holder's engine has finished into steps, and stores them one at a time.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tidings_client::{Client, Error, OutputQos, Step, Subscription};

use super::layout;
use crate::engine::Engine;
use crate::measurements::Counts;
use crate::plan::Plan;
use crate::samples::StepContents;

/// A step that is on its way to being stored.
type CommitInFlight = Pin<Box<dyn Future<Output = Result<Counts, Error>> + Send>>;

/// The steps of one term as the holder.
#[derive(Default)]
pub struct Committer {
    pending: Option<CommitInFlight>,
    /// The path and number of workers that the last step reported.
    reported_activity: Option<(String, u32)>,
    /// Whether the saved state still says that the partition has taken no step.
    is_saved_as_unused: bool,
}

impl Committer {
    pub fn new(is_saved_as_unused: bool) -> Self {
        Self { is_saved_as_unused, ..Self::default() }
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Sends a step, unless there is nothing new. No other may be pending. A step that would leave more
    /// keys than the next holder can load is refused.
    pub fn begin(
        &mut self,
        contents: Option<StepContents>,
        engine: &Engine,
        inputs: &Subscription,
        plan: &Plan,
    ) -> Result<(), Error> {
        debug_assert!(!self.is_pending());
        let activity = engine.activity();
        if contents.is_none() && self.reported_activity.as_ref() == Some(&activity) {
            return Ok(());
        }
        let StepContents { outputs, acks, keys, stored_keys, state, counts, notes } =
            contents.unwrap_or_default();
        if !keys.is_empty()
            && let Some(limit) = plan.client.as_ref().map(Client::step_key_limit)
            && stored_keys > limit
        {
            return Err(Error::Refused(format!(
                "the stage stops, because a partition would have over {limit} keys, counting each input of an open window, and no copy could load so many. Nothing is lost: raise the setting limits.picks, and start it again"
            )));
        }
        for note in notes {
            (plan.log)(&note);
        }
        let mut step = Step::default();
        for output in outputs {
            let mut qos = OutputQos::default();
            qos.priority = output.priority;
            qos.expiry = output.expiry;
            qos.reliability = output.reliability;
            qos.retain = output.retain;
            step.publish_as(output.topic, output.payload, output.attributes, qos);
        }
        for sample in acks {
            step.ack(sample);
        }
        for (key, value) in keys {
            match value {
                Some(value) => step.set_key(key, value),
                None => step.remove_key(key),
            }
        }
        let is_first_step = std::mem::take(&mut self.is_saved_as_unused);
        if let Some(state) = state.or(is_first_step.then(Vec::new)) {
            step.save(layout::encode(state, plan));
        }
        let (path, workers) = &activity;
        if plan.key.is_some() {
            step.report_with_keys(path, *workers, engine.load().keys as u64);
        } else {
            step.report(path, *workers);
        }
        self.reported_activity = Some(activity);
        let stored = inputs.commit(&step);
        self.pending = Some(Box::pin(async move { stored.await.map(|()| counts) }));
        Ok(())
    }

    /// Waits until any pending step is stored, and returns its counts. It is safe to cancel.
    pub async fn stored(&mut self) -> Result<Counts, Error> {
        let Some(pending) = &mut self.pending else { return Ok(Counts::default()) };
        let stored = pending.await;
        self.pending = None;
        stored
    }

    /// Stops waiting for any pending step. Returns its counts if it is known to be stored.
    pub fn abandon(&mut self) -> Option<Counts> {
        match self.pending.take()?.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(stored) => stored.ok(),
            Poll::Pending => None,
        }
    }
}
