//! What operators ask of a node: status, metrics, the event log, listings, traces, backups, and
//! changes to the settings and members.
//!
//! The request router calls these parts once it has checked the operator's rights, and where a
//! response must be up to date, once the node has caught up.

mod backup_format;
mod backups;
pub mod changes;
mod cluster_status;
mod conditions;
mod consumer_lag;
mod event_recorder;
mod inspections;
mod keyed_vitals;
pub mod lane_queries;
mod metrics;
mod monitoring;
mod outages;
pub mod settings_queries;
mod status_poll;
mod traces;

pub use self::backup_format::{AuthorityKind, BackupFrame, BackupHeader};
pub use self::backups::Backups;
pub use self::event_recorder::EventRecorder;
pub use self::inspections::InspectionId;
pub use self::monitoring::Monitoring;
pub use self::traces::Tracer;
