//! Whole-system tests: real `tidings` processes on loopback, and the client library.

mod access;
mod agreement;
mod backups;
mod channels;
mod commands;
mod damage;
mod durables;
mod explain;
mod failover;
mod filters;
mod frames;
mod groups;
mod history;
mod http;
mod library;
mod members;
mod mqtt;
mod nodes;
mod options;
mod order;
mod rig;
mod simulator;
mod sqlite;
mod stages;
mod timing;
mod watching;
