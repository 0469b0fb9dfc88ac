//! Whole-system tests: real `tidings` processes on loopback, and the client library.
//!
//! `rig`, `clock` and `manual_cluster` start and control the processes. Each other module tests one feature, and
//! each test's name is the promise that it checks.

mod access;
mod agreement;
mod backups;
mod buckets;
mod channels;
mod clock;
mod clocks;
mod commands;
mod consumers;
mod damage;
mod durables;
mod examples;
mod explain;
mod failover;
mod filters;
mod frames;
mod groups;
mod health;
mod history;
mod http;
mod http_keyed;
mod identity;
mod input;
mod keyed;
mod keyed_storage;
mod library;
mod limits;
mod manual_cluster;
mod members;
mod mqtt;
mod networks;
mod nodes;
mod options;
mod order;
mod publishers;
mod released;
mod restarts;
mod retained;
mod retention;
mod retries;
mod rig;
mod simulator;
mod sqlite;
mod stages;
mod timing;
mod trust;
mod upgrades;
mod watching;
