//! Checks buckets, ids, conditions and schedules.
//!
//! `ledger` first puts together what is known to be stored, from all that any client was told or saw. The
//! other modules judge the operations and the readers against that.
//!
//! | Module | Requires |
//! | --- | --- |
//! | `outcomes` | Each operation has an outcome in time, is refused only with cause, and is stamped in order. |
//! | `ids` | An id is stored once within its window, and its repeats are told so. |
//! | `registers`, `linearizability` | Reads and conditions agree with one order of the writes, and with real time. |
//! | `schedules` | A schedule fires once for each due time, and never early. |
//! | `readers` | Subscriptions get all that was stored, once and in order, and watches converge. |

mod ids;
mod ledger;
mod linearizability;
mod outcomes;
mod readers;
mod registers;
mod schedules;

use self::ledger::Ledger;
use super::evidence::Evidence;
use super::violation::Findings;

/// Judges what keyed clients were told and what they saw, which holds at any moment.
pub(super) fn check_deliveries(evidence: &Evidence<'_>, findings: &mut Findings) {
    let ledger = Ledger::new(evidence, findings);
    outcomes::check(&ledger, findings);
    ids::check(&ledger, findings);
    linearizability::check(&ledger, findings);
    schedules::check(&ledger, findings);
    readers::check_deliveries(&ledger, findings);
}

/// Judges what is missing, once the audits have begun.
pub(super) fn check_completeness(evidence: &Evidence<'_>, findings: &mut Findings) {
    let Some(audited_at) = evidence.history.keyed.audited_at else { return };
    // `check_deliveries` reports whatever is wrong with the ledger itself.
    let ledger = Ledger::new(evidence, &mut Findings::default());
    outcomes::check_timers_have_run(&ledger, findings);
    schedules::check_restored(&ledger, findings);
    readers::check_completeness(&ledger, audited_at, findings);
}
