//! Whole-system tests: real `tidings` processes on loopback, and the client library.

mod agreement;
mod commands;
mod failover;
mod filters;
mod frames;
mod library;
mod nodes;
mod options;
mod order;
mod rig;
mod simulator;
mod timing;
