//! Whole-system tests: real `tidings` processes on loopback, and the client library.

mod commands;
mod failover;
mod filters;
mod frames;
mod library;
mod nodes;
mod rig;
mod simulator;
