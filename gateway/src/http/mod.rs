//! The HTTP handlers, without I/O: publishing by POST, subscribing by server-sent events, writing and
//! reading keys and schedules, and the routes that report on the cluster.
//!
//! `net` parses the requests, and the gateway passes them here.

mod control;
mod event_stream;
mod graphs;
mod keyed_metrics;
mod metrics;
mod metrics_writer;
mod pending;
mod post_options;
mod preconditions;
mod publish;
mod query;
mod read_call;
mod read_rounds;
mod readiness;
mod transaction;
mod write_reply;
mod write_routes;

pub use self::control::{ControlCall, ControlRoute};
pub use self::event_stream::EventStream;
pub use self::pending::PendingRequests;
pub use self::post_options::PostOptions;
pub use self::publish::{HttpPublisher, Upload};
pub use self::read_call::ReadCall;
pub use self::readiness::check_ready;
pub use self::write_routes::start_write;
