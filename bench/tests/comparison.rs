//! The command line of `tidings-bench`, as far as it works without the peers.

use std::process::Command;

#[test]
fn a_wrong_row_is_refused_with_the_names_of_all_rows() {
    let output = Command::new(env!("CARGO_BIN_EXE_tidings-bench")).arg("put").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    for part in ["there is no row \"put\"", "publish, ", "puts, ids, gets, ", "limits"] {
        assert!(message.contains(part), "{message}");
    }
}
