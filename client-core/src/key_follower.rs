//! [`KeyFollower`]: loads the keys that a group's steps have stored, and then follows their changes.
//!
//! The keys are the retained samples of the group's *changelog*, and each step's changes end with a
//! *marker*. The follower subscribes to them as of one time, at which the last of them is a marker too.
//! It holds changes back until their marker, so the application only ever has the keys of some whole step.
//! After a gap it loads everything again, and the application keeps what it has until that is done.

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{Changelog, ChangelogRecord, GapReason, Start};
use tidings_protocol::{Moment, Pick, SubscriptionId, Timestamp};

use crate::client::Core;
use crate::error::Error;
use crate::event::Event;
use crate::group::KeyChanges;
use crate::sample::Delivered;
use crate::subscribe::{Item, Request};

/// One yield takes no further step once it has this many changes.
const FULL_CHANGES: usize = 16 << 10;
/// The follower fails once this many loads in a row have been overtaken by compaction.
const MAX_OVERTAKEN_LOADS: u32 = 20;

fn malformed() -> Error {
    Error::Failed("the broker sent a malformed key".into())
}

/// The end of a step in a changelog.
#[derive(Clone, Copy, Debug)]
struct Marker {
    time: Timestamp,
    /// The fencing number under which the step was stored.
    fence: u64,
}

/// Follows the keys of one member's group. It must be [closed](Self::close).
#[derive(Debug)]
pub struct KeyFollower {
    member: SubscriptionId,
    /// The subscription to the changelog, if the group has one.
    reading: Option<(SubscriptionId, Changelog)>,
    /// The changes that have come since the last marker. They are one step's, or while loading all the
    /// keys, which the broker's `limits.picks` bounds.
    unfinished: Vec<(String, Option<Vec<u8>>)>,
    /// Whether the next yield has all the keys.
    is_loading: bool,
    overtaken_loads: u32,
    has_yielded: bool,
    /// The step whose keys the application has. `None` if it has no keys, or none that are of use.
    yielded: Option<Marker>,
    failure: Option<Error>,
}

impl KeyFollower {
    /// A follower for the subscription `member`, which must be of a durable subscription or standby group.
    pub fn new(core: &mut Core, member: SubscriptionId) -> Result<Self, Error> {
        core.subscriptions.check_holds_keys(member)?;
        Ok(Self {
            member,
            reading: None,
            unfinished: Vec::new(),
            is_loading: true,
            overtaken_loads: 0,
            has_yielded: false,
            yielded: None,
            failure: None,
        })
    }

    /// Whether all the keys have been yielded once.
    pub fn is_loaded(&self) -> bool {
        self.has_yielded
    }

    /// Whether the member is the holder, and every step of earlier holders has been yielded.
    pub fn is_current(&self, core: &mut Core) -> bool {
        let Ok(Some(stored)) = core.subscriptions.stored_keys(self.member) else { return false };
        let Some((fence, last_marker)) = stored.takeover else { return false };
        match self.yielded {
            _ if Bug::StaleKeys.is_planted() => self.has_yielded,
            // A step under a higher number shows that the group has moved on, though the member has yet
            // to hear so. Its keys do not go with the member's cursor and state.
            Some(marker) => marker.fence == fence || Some(marker.time) == last_marker,
            None => self.has_yielded && last_marker.is_none(),
        }
    }

    /// The changes of the whole steps that have come, if any have. After an error, every call gives it
    /// again.
    pub fn next(&mut self, core: &mut Core, now: Moment) -> Option<Result<KeyChanges, Error>> {
        if self.failure.is_none() {
            match self.try_next(core, now) {
                Ok(changes) => return changes.map(Ok),
                Err(error) => self.failure = Some(error),
            }
            self.close(core);
        }
        self.failure.clone().map(Err)
    }

    /// Ends the subscription to the changelog, and forgets what has not been yielded.
    pub fn close(&mut self, core: &mut Core) {
        if let Some((id, _)) = self.reading.take() {
            core.unsubscribe(id);
        }
        self.unfinished = Vec::new();
        self.is_loading = true;
    }

    fn try_next(&mut self, core: &mut Core, now: Moment) -> Result<Option<KeyChanges>, Error> {
        let mut whole: Option<KeyChanges> = None;
        while whole.is_none() {
            if !self.follow_member(core)? {
                return Ok(None);
            }
            let Some(&(id, _)) = self.reading.as_ref() else {
                return Ok(self.is_loading.then(|| self.finish_step(None, None)));
            };
            while self.reading.is_some()
                && whole.as_ref().is_none_or(|whole| whole.changes.len() < FULL_CHANGES)
            {
                match core.next(id, || now) {
                    Some(Item::Sample(sample)) => {
                        let (stamp, track) = (sample.stamp.ok_or_else(malformed)?, sample.track);
                        // The sample is dropped before it is acknowledged. It holds an `Arc` of the
                        // cursor, which would otherwise have to be cloned.
                        let marker = self.take_sample(sample, stamp.time())?;
                        core.subscriptions.acknowledge(id, stamp, track);
                        if let Some(marker) = marker {
                            whole = Some(self.finish_step(Some(marker), whole));
                        }
                    }
                    Some(Item::Event(event)) => self.handle_event(&event, core)?,
                    Some(Item::End(end)) => {
                        end?;
                        return Err(Error::Failed("the broker stopped sending the keys".into()));
                    }
                    None => return Ok(whole),
                }
            }
        }
        Ok(whole)
    }

    /// Subscribes to the changelog that the member knows of, unless that has been done. Returns false
    /// while the member has not joined.
    fn follow_member(&mut self, core: &mut Core) -> Result<bool, Error> {
        let Some(stored) = core.subscriptions.stored_keys(self.member)? else { return Ok(false) };
        // A cluster that has been restored or recovered may have lost steps that were yielded.
        let has_lost_step = self.yielded.zip(stored.takeover).is_some_and(|(marker, takeover)| {
            let (fence, last_marker) = takeover;
            marker.fence < fence && Some(marker.time) > last_marker
        });
        let followed = self.reading.as_ref().map(|(_, changelog)| &changelog.marker_topic);
        if !has_lost_step && followed == stored.changelog.map(|changelog| &changelog.marker_topic) {
            return Ok(true);
        }
        let changelog = stored.changelog.cloned();
        if has_lost_step {
            self.yielded = None;
            self.has_yielded = false;
        }
        self.close(core);
        if let Some(changelog) = changelog {
            let mut request = Request::new(vec![changelog.pattern()]);
            request.start = Start::Select(Pick::Retained);
            self.reading = Some((core.subscribe(request)?, changelog));
        }
        Ok(true)
    }

    /// Keeps a changed key for its step. Returns the marker if the sample is one.
    fn take_sample(&mut self, sample: Delivered, time: Timestamp) -> Result<Option<Marker>, Error> {
        match Changelog::read(&sample.record()).ok_or_else(malformed)? {
            ChangelogRecord::Key(key, value) => {
                self.unfinished.push((key, value.map(<[u8]>::to_vec)));
                Ok(None)
            }
            ChangelogRecord::Marker(fence) => Ok(Some(Marker { time, fence })),
            ChangelogRecord::End => Err(Error::Fenced(
                "fenced: the stage has been reset or deleted, or has expired".into(),
            )),
        }
    }

    /// Adds the step that `marker` ends to the `earlier` steps of this yield.
    fn finish_step(&mut self, marker: Option<Marker>, earlier: Option<KeyChanges>) -> KeyChanges {
        self.yielded = marker;
        self.has_yielded = true;
        self.overtaken_loads = 0;
        let starts_again = std::mem::take(&mut self.is_loading);
        let changes = std::mem::take(&mut self.unfinished);
        let Some(mut whole) = earlier else { return KeyChanges { starts_again, changes } };
        whole.changes.extend(changes);
        whole
    }

    /// Has everything loaded again if the event says that changes are missing.
    fn handle_event(&mut self, event: &Event, core: &mut Core) -> Result<(), Error> {
        let (Event::Gap(gap), Some((_, changelog))) = (event, &self.reading) else { return Ok(()) };
        match gap.reason {
            GapReason::BestEffortLink
            | GapReason::BestEffortFailover
            | GapReason::BestEffortOverload => {}
            GapReason::Damaged if gap.to < changelog.began => {}
            GapReason::Damaged => {
                return Err(Error::Failed(format!(
                    "some of the stage's keys may be lost, so the stage must be reset: {gap}"
                )));
            }
            _ if Bug::SilentChangelogGap.is_planted() => {}
            _ => {
                self.overtaken_loads += u32::from(self.is_loading);
                if self.overtaken_loads == MAX_OVERTAKEN_LOADS {
                    return Err(Error::Failed(
                        "loading the stage's keys takes longer than replaced values are kept; raise the setting history.grace, or use more partitions".into(),
                    ));
                }
                self.close(core);
            }
        }
        Ok(())
    }
}
