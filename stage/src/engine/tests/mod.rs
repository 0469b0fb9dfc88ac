//! Tests of the pipeline against naive models, and of the policies on real processes.

mod keys;
mod policies;
mod queues;
mod rig;
mod upstreams;
mod windows;
