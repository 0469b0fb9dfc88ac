//! The simulated world: nodes and clients on a simulated network, disks and clocks.
//!
//! `run` steps through the phases of a run. `engine` takes each event from the `scheduler` and routes
//! it to the `network` or to a `host`, which is a `server` or one of the `clients`. A seed must always
//! give the same run, so the order of random draws and of scheduled events is part of the behaviour.
//!
//! There are two time scales. True time is the simulator's own clock, which no fault affects. The
//! scenario's time counts from time zero, when publishing begins. Before that comes the warm-up, in which
//! clients connect.

mod clients;
mod convergence;
mod engine;
mod environment;
mod frame_samples;
mod host;
mod impostors;
mod mqtt_fuzz;
mod network;
mod observer;
mod releases;
mod restore;
mod run;
mod scheduler;
mod server;
mod setup;
mod turn;

pub use self::mqtt_fuzz::play_packets;
pub use self::run::{Run, sample_frames, simulate};
