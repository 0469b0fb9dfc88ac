//! The limits on graphs and their files.

/// The most bytes in the file of a graph or of an operator.
pub const FILE_BYTES: usize = 1 << 20;
/// The most operators in a graph, with those of its composites.
pub const OPERATORS: usize = 1024;
/// The most sources in a graph, and likewise the most sinks.
pub const SOURCES_OR_SINKS: usize = 256;
/// The most edges into one operator or sink, and likewise the most out of one operator.
pub const EDGES: usize = 64;
/// How deep composites may nest.
pub const NESTING: usize = 16;
/// The most bytes in a name as it is written.
pub const NAME_BYTES: usize = 64;
/// The most bytes in `GRAPH.OPERATOR`. The rest of a group's name is for its partition.
pub const STAGE_NAME_BYTES: usize = 200;
/// The most rates of one source.
pub const RATES: usize = 16;
/// The most replicas of one operator.
pub const REPLICAS: u32 = 8;
/// The most partitions of one operator.
pub const PARTITIONS: u32 = 256;
/// The most workers of one partition.
pub const WORKERS: u32 = 1024;
/// The most inputs in a window by count, and likewise in a queue.
pub const INPUTS: u32 = 1_000_000;
/// The most sliding windows that one input may be in.
pub const OVERLAPPING_WINDOWS: u32 = 100_000;
/// The most bytes in a parameter's value.
pub const VALUE_BYTES: usize = 64 << 10;
/// The most mistakes that are reported at once.
pub const MISTAKES: usize = 50;
