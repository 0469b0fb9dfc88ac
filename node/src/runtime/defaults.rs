//! What a `tidings` process assumes when it is told nothing else, shared with the programs that start one.

/// How many lanes a cluster is founded with, unless its configuration says otherwise.
pub const DEFAULT_LANES: u8 = 6;
/// The port of a node that is given none. Further local nodes take the ports above.
pub const DEFAULT_PORT: u16 = 7400;
/// With this environment variable set, `tidings` stops when its standard input closes. A child that
/// is given a pipe there never outlives its parent.
pub const STOP_WITH_STDIN: &str = "TIDINGS_STOP_WITH_STDIN";
