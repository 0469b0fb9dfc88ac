//! Gives the caretaker its chores, acts on what it finds, and knows whether there is room.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tidings_broker::history::{Brief, Findings, HistoryConfig, LaneBrief, SieveId, WhenFull};
use tidings_broker::lane::Lane;
use tidings_broker::{Outlet, Room};
use tidings_protocol::planted::Bug;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::GapReason;
use tidings_protocol::{LaneId, Limits, Moment, NodeId, Timestamp};

use crate::caretaker::{Chore, ChoreDone};
use crate::groups::{Barriers, Groups};
use crate::outside::Outside;
use crate::{Group, NodeConfig};

/// Between chores when more is waiting, as a share of the usual time.
const HURRY: u32 = 20;
/// A barrier is trusted for this many of the usual times.
const SETTLED_LASTS: u32 = 10;
/// A lane's leader is asked for a cut that it has not made by itself after this many.
const OVERDUE_AFTER: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fullness {
    #[default]
    Room,
    /// It is well past its storage limit, though enough can be evicted.
    Behind,
    AtLimit,
    DiskFull,
}

pub struct Upkeep {
    config: HistoryConfig,
    me: NodeId,
    /// Numbers the chores, from a start that differs each time that the node does.
    begun: u64,
    pub finished: u64,
    last_ended: Moment,
    due_at: Moment,
    paused_until: Moment,
    is_hurried: bool,
    starts_afresh: bool,
    /// Whether the keeper had more to do when it last ran.
    has_more: bool,
    pub chore: Option<Chore>,
    asked: Option<(Barriers, Timestamp)>,
    settled: Option<Timestamp>,
    /// Since when each cut of the last round has been wanted.
    unmade: BTreeMap<(LaneId, SieveId, Timestamp), Moment>,
    pub free_bytes: u64,
    can_cope: bool,
    clean_through: Timestamp,
    has_scrubbed_all: bool,
    pub fullness: Fullness,
}

impl Upkeep {
    pub fn new(config: &NodeConfig, now: Moment) -> Self {
        let (begun, (chore, asked, settled, clean_through, fullness)) =
            (config.boot >> 1, Default::default());
        Self {
            config: config.history,
            me: config.me,
            starts_afresh: false,
            begun,
            finished: begun,
            last_ended: now,
            due_at: now,
            paused_until: now,
            is_hurried: false,
            has_more: false,
            chore,
            asked,
            settled,
            unmade: BTreeMap::new(),
            free_bytes: u64::MAX,
            can_cope: true,
            clean_through,
            has_scrubbed_all: false,
            fullness,
        }
    }

    /// Has a chore begin soon.
    pub fn hurry(&mut self) {
        self.due_at = self.due_at.min(self.last_ended + self.config.upkeep / HURRY);
    }

    /// Has the newest files scrubbed soon, and gives what `finished` will be once they are.
    pub fn want_scrub(&mut self) -> u64 {
        self.is_hurried = true;
        self.hurry();
        self.begun + 1
    }

    /// Forgets all that it knew of the lanes' files, unless a chore is reading them. Returns whether it did.
    /// No other begins before `next_try`, or on a slow disk one would always be running.
    pub fn let_go(&mut self, next_try: Moment) -> bool {
        if !Bug::NoUpkeepPause.is_planted() {
            self.paused_until = next_try;
        }
        if self.begun == self.finished {
            (self.starts_afresh, self.can_cope, self.has_more) = (true, true, false);
            (self.asked, self.settled, self.clean_through, self.unmade) = Default::default();
        }
        self.begun == self.finished
    }

    pub fn deadline(&self) -> Moment {
        if self.begun == self.finished { self.due_at.max(self.paused_until) } else { Moment::NEVER }
    }

    /// What to tell the peers. A replica that is being repaired may yet fetch older values.
    pub fn clean_through(&self, groups: &mut Groups) -> Timestamp {
        if groups.replicas().any(|replica| replica.trouble().is_some()) {
            Timestamp::START
        } else {
            self.clean_through
        }
    }

    /// `may_rewrite` is false while a backup reads the files.
    pub fn advance(&mut self, groups: &mut Groups, may_rewrite: bool, out: &mut Outside) {
        if let Some((_, time)) = self.asked.take_if(|(barriers, _)| groups.has_reached(barriers)) {
            self.settled = Some(time);
        }
        let (stored_bytes, needs_reserve) =
            (groups.broker.stored_bytes(), groups.replicas().any(|replica| replica.is_full()));
        self.review_room(stored_bytes, needs_reserve, groups, out);
        if out.now() < self.deadline() {
            return;
        }
        let is_holder = out.map.placement.holders.contains(&self.me);
        if self.asked.is_none() && out.knows_time() && is_holder {
            self.asked = Some((groups.barriers(|_| true), out.time()));
        }
        (self.begun, self.due_at) = (self.begun + 1, out.now() + self.config.upkeep);
        let archives: Vec<_> =
            groups.replicas().map(|replica| replica.archive().cloned()).collect();
        // A new store may be copying old values, and its groups may know of it before the map does.
        let mut holders = BTreeSet::from_iter(out.map.placement.holders.iter().copied());
        groups.broker.replicas().for_each(|replica| holders.extend(replica.members()));
        let lanes = groups.broker.lanes();
        let lane = |(lane, id): (&Lane, LaneId)| {
            Some(LaneBrief {
                archive: lane.replica.archive()?.clone(),
                sieves: lane.state().sieves.clone(),
                pins: pins(lanes, id),
            })
        };
        let lanes = lanes.iter().zip(LaneId::all(u8::MAX)).map(lane).collect::<Option<Vec<_>>>();
        let peers = holders
            .into_iter()
            .filter(|&id| id != self.me)
            .map(|id| out.mesh.last_heartbeat(id).clean_through);
        let agreed = peers.fold(self.clean_through(groups), Timestamp::min);
        let brief = lanes.filter(|_| out.knows_time() && is_holder).map(|lanes| Brief {
            config: self.config,
            settings: groups.coordinator.settings().clone(),
            lanes,
            time: out.time(),
            settled: self
                .settled
                .filter(|&settled| out.time() - settled <= SETTLED_LASTS * self.config.upkeep),
            agreed,
            stored_bytes,
            may_rewrite,
            // Replicas number their own drafts from the lower half.
            nonce: !self.begun,
        });
        let (is_hurried, least_free) =
            (std::mem::take(&mut self.is_hurried), self.config.least_free.0);
        let starts_afresh = std::mem::take(&mut self.starts_afresh);
        self.chore =
            Some(Chore { archives, brief, is_hurried, starts_afresh, least_free, needs_reserve });
    }

    fn review_room(
        &mut self,
        stored: u64,
        needs_reserve: bool,
        groups: &mut Groups,
        out: &Outside,
    ) {
        let limit = self.config.limit.map_or(u64::MAX, |limit| limit.0);
        let fullness = match () {
            _ if needs_reserve || self.free_bytes < self.config.least_free.0 => Fullness::DiskFull,
            _ if stored >= limit
                && (!self.can_cope || self.config.when_full == WhenFull::Refuse) =>
            {
                Fullness::AtLimit
            }
            _ if stored >= limit.saturating_add(limit / 4) => Fullness::Behind,
            _ => Fullness::Room,
        };
        if std::mem::replace(&mut self.fullness, fullness) != fullness {
            match self.warning() {
                Some(warning) => tracing::warn!("this node {warning}"),
                None => tracing::info!("this node has room again"),
            }
        }
        if needs_reserve || stored >= limit && fullness != Fullness::AtLimit {
            self.hurry();
        }
        let placement = &out.map.placement;
        let of = |id| if id == self.me { fullness } else { out.mesh.last_heartbeat(id).fullness };
        let first = |wanted| {
            let counts = |&id: &NodeId| {
                of(id) == wanted && (out.mesh.is_up(id) || wanted == Fullness::DiskFull)
            };
            placement.holders.iter().copied().find(counts).map(|id| out.map.name(id))
        };
        let can_write = |voters: &[NodeId]| {
            2 * voters
                .iter()
                .filter(|&&id| out.mesh.is_up(id) && of(id) != Fullness::DiskFull)
                .count()
                > voters.len()
        };
        let is_writable =
            placement.seatings().iter().any(|seating| can_write(seating.lane_voters()));
        let refuse = |cause: String| {
            Room::None(format!("not stored: {cause}; publishing resumes once there is room"))
        };
        groups.broker.room =
            match (first(Fullness::DiskFull).filter(|_| !is_writable), first(Fullness::AtLimit)) {
                (Some(name), _) => refuse(format!("the disk of {name} is full")),
                (_, Some(name)) => {
                    refuse(format!("{name} is at its storage limit (setting history.limit)"))
                }
                _ if first(Fullness::Behind).is_some() => Room::Coming,
                _ => Room::Enough,
            };
    }

    fn warning(&self) -> Option<String> {
        let limit = self.config.limit.unwrap_or_default();
        match self.fullness {
            Fullness::Room => None,
            Fullness::Behind => Some(format!(
                "is past its storage limit of {limit}, and publishers wait for eviction"
            )),
            Fullness::AtLimit => {
                Some(format!("is at its storage limit of {limit}, and publishes are refused"))
            }
            Fullness::DiskFull => Some(format!(
                "has a full disk: {} is free, and history.least-free is {}",
                ByteSize(self.free_bytes),
                self.config.least_free
            )),
        }
    }

    /// What makes the node unhealthy, and what else an operator should know. Each follows its name.
    pub fn news(&self, groups: &mut Groups, out: &Outside) -> (Vec<String>, Vec<String>) {
        let (time, is_store) = (out.time(), out.map.placement.target.stores.contains(&self.me));
        let trouble = |(replica, group): (&mut tidings_replication::Replica, Group)| {
            Some(format!("cannot vouch for {}: {}", group.title(), replica.trouble()?))
        };
        let mut problems: Vec<_> = groups
            .replicas()
            .zip(Group::all(if is_store { u8::MAX } else { 0 }))
            .filter_map(trouble)
            .collect();
        let mut warnings = Vec::new();
        if self.fullness == Fullness::Behind { &mut warnings } else { &mut problems }
            .extend(self.warning());
        let evictions = groups
            .broker
            .lanes()
            .iter()
            .flat_map(|lane| lane.state().sieves.reach_of(GapReason::Evicted));
        let is_near = |limit: ByteSize| groups.broker.stored_bytes() >= limit.0 / 2;
        if let Some(through) = evictions.max().filter(|&through| time - through < self.config.keep)
            && self.config.limit.is_some_and(is_near)
        {
            warnings.push(format!(
                "has evicted samples through {through} to stay within its storage limit"
            ));
        }
        for (lane, id) in groups.broker.lanes().iter().zip(LaneId::all(u8::MAX)) {
            if let Some(found) =
                lane.leader_state().and_then(|state| state.sieves.reach_of(GapReason::Truncated))
                && time - found < self.config.keep
            {
                warnings.push(format!(
                    "leads lane {id}, which may have lost acknowledged samples: the nodes restarted without the only one that held them, as was found at {found}"
                ));
            }
        }
        warnings.extend(
            (!self.has_scrubbed_all)
                .then(|| "is still checking its history since it started".to_owned()),
        );
        (problems, warnings)
    }

    pub fn handle_done(&mut self, done: ChoreDone, groups: &mut Groups, out: &mut Outside) {
        (self.finished, self.last_ended) = (self.begun, out.now());
        (self.free_bytes, self.has_scrubbed_all) = (done.free_bytes, done.has_scrubbed_all);
        done.damaged.iter().for_each(|(group, file)| groups.replica(*group).handle_damage(file));
        self.has_more = done.findings.as_ref().map_or(self.has_more, |findings| findings.has_more);
        if self.has_more || self.is_hurried || !self.has_scrubbed_all {
            self.hurry();
        }
        let Some(Findings {
            cuts,
            rolls,
            rewrites,
            damaged,
            tombstone,
            clean_through,
            can_cope,
            ..
        }) = done.findings
        else {
            return;
        };
        self.can_cope = can_cope.unwrap_or(self.can_cope || self.fullness == Fullness::Room);
        self.clean_through = clean_through.unwrap_or(self.clean_through);
        damaged
            .iter()
            .for_each(|(lane, file)| groups.replica(Group::Lane(*lane)).handle_damage(file));
        rolls.into_iter().for_each(|lane| groups.replica(Group::Lane(lane)).roll());
        rewrites
            .into_iter()
            .for_each(|(lane, old, new)| groups.replica(Group::Lane(lane)).replace(&old, new));
        let mut earlier = std::mem::take(&mut self.unmade);
        for (lane, cut) in cuts {
            let key = (lane, cut.id.clone(), cut.from);
            let since = earlier.remove(&key).unwrap_or(out.now());
            let is_overdue = out.now() - since >= OVERDUE_AFTER * self.config.upkeep;
            self.unmade.insert(key, if is_overdue { out.now() } else { since });
            groups.broker.ask_for_cut(lane, cut, is_overdue, out);
        }
        for lane in LaneId::all(groups.broker.lanes().len() as u8) {
            if groups.broker.lane(lane).head() < tombstone {
                groups.broker.ask_for_mark(lane, tombstone, out);
            }
        }
    }
}

/// What the names and sessions of all lanes still need of one.
fn pins(lanes: &[Lane], of: LaneId) -> BTreeMap<Pattern, Timestamp> {
    let mut floors = BTreeMap::new();
    let states = || lanes.iter().map(Lane::state);
    let names = states().flat_map(|state| state.names.all.values()).filter(|name| !name.is_expired);
    let sessions = states().flat_map(|state| state.sessions.0.values());
    let sessions = sessions
        .filter_map(|session| Some((session.place.cursor.as_deref()?, &session.wants.patterns)));
    for (cursor, patterns) in
        names.map(|name| (&name.cursor, &name.terms.scope.patterns)).chain(sessions)
    {
        let floor = cursor.position.floor(of);
        for text in patterns {
            floors
                .entry(text)
                .and_modify(|lowest: &mut Timestamp| *lowest = floor.min(*lowest))
                .or_insert(floor);
        }
    }
    floors
        .into_iter()
        .filter_map(|(text, floor)| Some((Pattern::parse(text, &Limits::CEILING).ok()?, floor)))
        .collect()
}
