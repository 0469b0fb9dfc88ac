//! Reads `--lines` input on a thread of its own, so that a quiet pipe never holds up the connection.

use std::io::{BufRead, BufReader, Read};

use tokio::sync::mpsc;

use crate::failure::{Failure, Outcome, Status};

/// The reader waits while this many groups of lines are unpublished.
const WAITING_GROUPS: usize = 2;
const GROUP_LINES: usize = 1024;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A line's number, from 1, and its bytes or why they cannot be had.
pub type Line = (u64, Outcome<Vec<u8>>);

/// The lines that are not blank. It ends after an error.
pub struct Lines {
    groups: mpsc::Receiver<Vec<Line>>,
    group: std::vec::IntoIter<Line>,
}

impl Lines {
    pub fn read(input: Box<dyn Read + Send>, limit: usize) -> Self {
        let (sender, groups) = mpsc::channel(WAITING_GROUPS);
        std::thread::spawn(move || {
            let (mut input, mut group) = (BufReader::with_capacity(64 << 10, input), Vec::new());
            for number in 1.. {
                let line = read_line(&mut input, number == 1, limit).transpose();
                let is_last = !matches!(line, Some(Ok(_)));
                let is_blank = matches!(&line, Some(Ok(text)) if text.trim_ascii().is_empty());
                group.extend(line.filter(|_| !is_blank).map(|line| (number, line)));
                let may_block = !input.buffer().contains(&b'\n');
                let is_due = is_last || may_block || group.len() >= GROUP_LINES;
                if is_due && sender.blocking_send(std::mem::take(&mut group)).is_err() || is_last {
                    return;
                }
            }
        });
        Self { groups, group: Vec::new().into_iter() }
    }

    /// It is safe to cancel.
    pub async fn has_more(&mut self) -> bool {
        while self.group.len() == 0
            && let Some(group) = self.groups.recv().await
        {
            self.group = group.into_iter();
        }
        self.group.len() > 0
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> Option<Line> {
        self.has_more().await;
        self.group.next()
    }
}

fn read_line(input: &mut impl BufRead, is_first: bool, limit: usize) -> Outcome<Option<Vec<u8>>> {
    let (mut line, most) = (Vec::new(), limit + BYTE_ORDER_MARK.len() + b"\r\n".len());
    if input.take(most as u64).read_until(b'\n', &mut line).map_err(Failure::invalid)? == 0 {
        return Ok(None);
    }
    if is_first && matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err(Failure::invalid("the input is UTF-16; save it as UTF-8"));
    }
    if is_first && line.starts_with(BYTE_ORDER_MARK) {
        line.drain(..BYTE_ORDER_MARK.len());
    }
    line.pop_if(|last| *last == b'\n');
    line.pop_if(|last| *last == b'\r');
    if line.len() > limit { Err(too_large(limit)) } else { Ok(Some(line)) }
}

pub fn too_large(limit: usize) -> Failure {
    let problem =
        format!("the payload is over the limit of {limit} bytes (setting limits.payload-bytes)");
    Failure::new(Status::Refused, problem)
}
