//! The state of a member that holds a durable subscription, or is a standby group's active member.
//!
//! A holder has its cursor saved by sending it, in a heartbeat or a step, under its fencing number
//! and a rising serial. It has at most one step in flight. A `GroupMember` owns the [`Holder`], and
//! the inbox that the cursor comes from.
//!
//! A serial numbers the holder's saves, and the group coordinator confirms a save by reporting its
//! serial. The coordinator's reports of the group's state are called snapshots.

use std::ops::RangeInclusive;
use std::time::Duration;

use tidings_protocol::wire::{GroupSnapshot, HolderReport, Step};
use tidings_protocol::{Cursor, Moment};

use super::step::StepHeader;
use crate::error::Error;
use crate::sample::{Delivered, MemberRole, PendingConfirmation};
use crate::subscribe::Inbox;

/// A step may be large, so the pause before each resend is half as long again as the last.
const FIRST_STEP_BACKOFF: Duration = Duration::from_millis(150);
const MAX_STEP_BACKOFF: Duration = Duration::from_secs(2);

/// A step that the group coordinator has not yet confirmed.
#[derive(Debug)]
struct PendingStep {
    step: Box<Step>,
    /// The cursor that heartbeats carry meanwhile. If they carried the step's own cursor, that
    /// could be saved without the step's outputs.
    cursor_before: Cursor,
    send_at: Moment,
    backoff: Duration,
}

/// The serials that a member used while it last was the holder, before the group moved away from it.
/// Serials go on rising when it holds again, so each names one save.
#[derive(Clone, Debug)]
pub struct FormerSerials {
    /// The serials that are known to have been saved.
    saved: RangeInclusive<u64>,
    /// The highest serial that a confirmation may wait for.
    last: u64,
}

impl FormerSerials {
    /// A serial that is never saved once the member has been a standby again.
    pub const NEVER_SAVED: u64 = 0;

    /// Whether the save with this serial was confirmed before the group moved. `None` if the member used
    /// the serial after it became the holder again.
    pub fn outcome(&self, serial: u64) -> Option<Result<(), Error>> {
        (serial <= self.last)
            .then(|| if self.saved.contains(&serial) { Ok(()) } else { Err(moved()) })
    }
}

/// The error for a step or an acknowledgement from before the group moved away from the member.
pub fn moved() -> Error {
    Error::Fenced("fenced: the group has moved to another member, and this one stands by".into())
}

/// Which of a holder's acknowledgements have been sent, and which have been saved.
#[derive(Debug)]
pub struct Holder {
    fence: u64,
    /// Every serial of this holder is higher.
    serials_after: u64,
    /// The serial of the newest cursor that has been put in a heartbeat or a step.
    serial: u64,
    /// The highest serial that the group coordinator has reported as saved.
    saved_serial: u64,
    /// Whether the next cursor must be saved, and so needs a new serial.
    is_dirty: bool,
    pending_step: Option<PendingStep>,
}

impl Holder {
    /// A holder under `fence`, whose serials follow any `former` ones of its member.
    pub fn new(fence: u64, former: Option<&FormerSerials>) -> Self {
        let serial = former.map_or(0, |former| former.last);
        Self {
            fence,
            serials_after: serial,
            serial,
            saved_serial: serial,
            is_dirty: false,
            pending_step: None,
        }
    }

    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// What is left to know of this holder once the group has moved away from it.
    pub fn to_former(&self) -> FormerSerials {
        FormerSerials { saved: self.serials_after + 1..=self.saved_serial, last: self.serial + 1 }
    }

    /// The role of the samples that are delivered to this holder.
    pub fn role(&self) -> MemberRole {
        MemberRole::Holder { fence: self.fence }
    }

    /// Asks for the present cursor to be saved by a coming heartbeat. Returns the confirmation to wait
    /// for.
    pub fn request_save(&mut self) -> PendingConfirmation {
        self.is_dirty = true;
        PendingConfirmation::Serial(self.serial + 1)
    }

    /// Whether a cursor or step has been sent and is not yet known to be saved.
    pub fn is_save_in_flight(&self) -> bool {
        self.serial != self.saved_serial
    }

    /// Whether a new cursor should be sent at once. That is false while the previous save is
    /// unconfirmed, so acknowledgements gather into one save.
    pub fn has_cursor_to_send(&self) -> bool {
        self.is_dirty && !self.is_save_in_flight()
    }

    pub fn has_saved(&self, serial: u64) -> bool {
        self.saved_serial >= serial
    }

    pub fn has_saved_everything(&self) -> bool {
        !self.is_dirty && !self.is_save_in_flight()
    }

    /// The fencing number, serial and cursor for the next heartbeat, or `None` if there is no cursor
    /// yet. The serial rises if a save was requested. While a step is pending, the serial and cursor
    /// are those from before the step.
    pub fn next_cursor_report(&mut self, inbox: Option<&Inbox>) -> Option<HolderReport> {
        if let Some(pending) = &self.pending_step {
            debug_assert_eq!(pending.step.serial, self.serial, "a step has the newest serial");
            let cursor = pending.cursor_before.clone();
            return Some(HolderReport { fence: self.fence, serial: self.serial - 1, cursor });
        }
        if self.is_dirty {
            self.is_dirty = false;
            self.serial += 1;
        }
        Some(HolderReport { fence: self.fence, serial: self.serial, cursor: inbox?.cursor()? })
    }

    /// Records the highest serial that the coordinator has saved, and forgets a pending step which that
    /// covers. A snapshot with another holder's fencing number is ignored.
    pub fn handle_snapshot(&mut self, snapshot: &GroupSnapshot) {
        if snapshot.fence == self.fence {
            self.saved_serial = self.saved_serial.max(snapshot.saved_serial);
            self.pending_step.take_if(|pending| pending.step.serial <= self.saved_serial);
        }
    }

    /// Begins a step of `group` that acknowledges the samples `done` in `inbox`, whose cursor is now
    /// `cursor_before`. If `encode` fails, nothing is acknowledged.
    pub fn begin_step(
        &mut self,
        group: &str,
        inbox: &mut Inbox,
        cursor_before: Cursor,
        done: &[Delivered],
        encode: impl FnOnce(StepHeader) -> Result<Step, Error>,
    ) -> Result<PendingConfirmation, Error> {
        if self.pending_step.is_some() {
            return Err(Error::Invalid("the last step has not been stored yet".into()));
        }
        let is_former = |role| role != self.role() && matches!(role, MemberRole::Holder { .. });
        if self.serials_after > 0 && done.iter().any(|sample| is_former(sample.role)) {
            return Err(moved());
        }
        if done.iter().any(|sample| sample.role != self.role()) {
            return Err(Error::Invalid(
                "a step has a sample that came on standby, or to another subscription".into(),
            ));
        }
        let serial = self.serial + 1;
        let cursor = cursor_before.clone();
        let mut step =
            encode(StepHeader { group: group.to_owned(), fence: self.fence, serial, cursor })?;
        for sample in done {
            if let Some(stamp) = sample.stamp {
                inbox.acknowledge(stamp, sample.track);
            }
        }
        step.cursor = inbox.cursor().expect("the inbox had a cursor before the step");
        self.serial = serial;
        self.is_dirty = false;
        self.pending_step = Some(PendingStep {
            step: step.into(),
            cursor_before,
            send_at: Moment(0),
            backoff: FIRST_STEP_BACKOFF,
        });
        Ok(PendingConfirmation::Serial(serial))
    }

    /// When the pending step is next to be sent, if there is one.
    pub fn step_deadline(&self) -> Moment {
        self.pending_step.as_ref().map_or(Moment::NEVER, |pending| pending.send_at)
    }

    /// The pending step, if it is due to be sent or sent again.
    pub fn poll_step(&mut self, now: Moment) -> Option<Box<Step>> {
        let pending = self.pending_step.as_mut().filter(|pending| now >= pending.send_at)?;
        pending.send_at = now + pending.backoff;
        pending.backoff = (pending.backoff * 3 / 2).min(MAX_STEP_BACKOFF);
        Some(pending.step.clone())
    }

    /// Makes any pending step due at once, for a new broker.
    pub fn resend_step(&mut self) {
        if let Some(pending) = &mut self.pending_step {
            pending.send_at = Moment(0);
        }
    }

    /// Stops sending any pending step, because the member has ended.
    pub fn abandon_step(&mut self) {
        self.pending_step = None;
    }
}
