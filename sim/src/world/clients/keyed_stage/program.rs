//! The part that one client plays in a keyed stage.

use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::Core;
use tidings_protocol::Moment;

use super::auditor::Auditor;
use super::copy::StageCopy;
use crate::history::StageRecord;
use crate::scenario::Scenario;

enum Job {
    Copy(Box<StageCopy>),
    Audit(Box<Auditor>),
}

/// One client's program for the stage with the index `stage`.
pub struct StageProgram {
    stage: usize,
    job: Job,
}

impl StageProgram {
    /// The program of the copy with this index in its stage.
    pub fn copy(stage: usize, index: usize, scenario: &Scenario) -> Self {
        let copy = StageCopy::new(scenario.stages[stage].clone(), index, scenario.duration.0);
        Self { stage, job: Job::Copy(copy.into()) }
    }

    pub fn auditor(stage: usize, scenario: &Scenario) -> Self {
        let auditor = Auditor::new(scenario.stages[stage].clone(), scenario.duration.0);
        Self { stage, job: Job::Audit(auditor.into()) }
    }

    /// Forgets all that the process knew.
    pub fn restart(&mut self, records: &mut [StageRecord]) {
        match &mut self.job {
            Job::Copy(copy) => copy.restart(&mut records[self.stage]),
            Job::Audit(auditor) => auditor.restart(),
        }
    }

    /// Whether the program will publish and reset no more, and awaits no outcome of that.
    pub fn is_finished(&self, core: &Core) -> bool {
        match &self.job {
            Job::Copy(copy) => copy.has_stopped_publishing() && core.unsettled().is_empty(),
            Job::Audit(auditor) => auditor.has_made_resets(),
        }
    }

    /// Records what has come, and begins what is due. Returns when there is next something to do.
    pub fn act(
        &mut self,
        core: &mut Core,
        records: &mut [StageRecord],
        random: &mut Rng,
        (now, moment): (Duration, Moment),
    ) -> Option<Duration> {
        let record = &mut records[self.stage];
        match &mut self.job {
            Job::Copy(copy) => copy.act(core, record, random, (now, moment)),
            Job::Audit(auditor) => auditor.act(core, record, (now, moment)),
        }
    }
}
