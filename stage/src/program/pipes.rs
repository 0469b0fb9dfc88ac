//! The tasks that write a worker's input and read its output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::mpsc;

const READ_BYTES: usize = 64 << 10;

/// News from one worker's standard output.
pub struct Report {
    pub worker_id: u64,
    /// One or more whole lines without their line breaks, or why no more will be read.
    pub lines: Result<Vec<Vec<u8>>, OutputEnd>,
}

/// Why a worker's output is no longer read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputEnd {
    /// The program has closed its output, as it does when it exits.
    Closed,
    /// The program wrote a line that is over the plan's limit.
    LineTooLong,
}

/// Copies the queue to the process's input, until either is closed. It sets `is_written` after
/// each write.
pub async fn write_input(
    mut stdin: ChildStdin,
    mut queue: mpsc::Receiver<Vec<u8>>,
    is_written: Arc<AtomicBool>,
) {
    while let Some(bytes) = queue.recv().await {
        if stdin.write_all(&bytes).await.is_err() {
            break;
        }
        is_written.store(true, Ordering::Relaxed);
    }
}

/// Reports the whole lines that the process writes, and finally why there are no more.
pub async fn read_output(
    worker_id: u64,
    mut stdout: ChildStdout,
    max_line_bytes: usize,
    reports: mpsc::Sender<Report>,
) {
    let is_newline = |byte: &u8| *byte == b'\n';
    let mut buffer = Vec::new();
    let end = loop {
        buffer.reserve(READ_BYTES);
        let Ok(count @ 1..) = stdout.read_buf(&mut buffer).await else { break OutputEnd::Closed };
        // Only the first line can have grown over several reads, so only that one is measured.
        if buffer.len() > max_line_bytes && !buffer[..=max_line_bytes].contains(&b'\n') {
            break OutputEnd::LineTooLong;
        }
        let new_from = buffer.len() - count;
        let Some(offset) = buffer[new_from..].iter().rposition(is_newline) else { continue };
        let last_newline = new_from + offset;
        let lines = buffer[..last_newline]
            .split(is_newline)
            .map(|line| line.strip_suffix(b"\r").unwrap_or(line).to_vec())
            .collect();
        buffer.drain(..=last_newline);
        reports.send(Report { worker_id, lines: Ok(lines) }).await.ok();
    };
    reports.send(Report { worker_id, lines: Err(end) }).await.ok();
}
