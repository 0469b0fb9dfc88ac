//! One process of a program, and the questions that it has yet to answer.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Plan;
use crate::dialect::{OUTPUT_BYTES, show};

/// A worker is given what it does in about this long, so that little is stuck behind it if it is slow.
const AHEAD_TIME: Duration = Duration::from_millis(30);
const AHEAD_BYTES: usize = 256 << 10;
const MOST_AHEAD: usize = 1024;
/// Requests about state go beyond that.
const SPARE_WRITES: usize = 16;
const FLUSH_ADVICE: &str = "If it buffers its output, have it flush each line: python -u, print(…, flush=True), flush(stdout()) in R, or stdbuf -oL";

/// What an answer will be to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ticket {
    Job(u64),
    /// Of the state before that job.
    Checkpoint(u64),
    /// Only a restore, or something that is no longer wanted.
    Nothing,
}

/// What a worker has written, by its number. An error follows "the program", and is empty at the end of its output.
pub struct Report(pub u64, pub Result<Vec<Vec<u8>>, String>);

/// Dropping it kills the process, with all that it has started.
pub struct Worker {
    pub number: u64,
    child: Child,
    writes: mpsc::Sender<Vec<u8>>,
    unwritten: Vec<u8>,
    pub tickets: VecDeque<Ticket>,
    /// Of its last answer, or of the question that ended its idleness.
    progressed: Instant,
    /// For each answer, once it has given one.
    pub cost: Option<Duration>,
    answer_bytes: usize,
    pub is_used: bool,
    _pipes: JoinSet<()>,
}

impl Worker {
    pub fn start(
        number: u64,
        arguments: &[OsString],
        plan: &Plan,
        reports: mpsc::Sender<Report>,
    ) -> io::Result<Self> {
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]).env("TIDINGS_STAGE", &plan.name).process_group(0);
        let (mut child, (writes, queue)) = (
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
            mpsc::channel(MOST_AHEAD + SPARE_WRITES),
        );
        let mut pipes = JoinSet::new();
        pipes.spawn(write(child.stdin.take().expect("it is piped"), queue));
        pipes.spawn(read(
            number,
            child.stdout.take().expect("it is piped"),
            plan.line_bytes,
            reports,
        ));
        let (unwritten, tickets, cost, answer_bytes, is_used) = Default::default();
        Ok(Self {
            number,
            child,
            writes,
            unwritten,
            tickets,
            progressed: Instant::now(),
            cost,
            answer_bytes,
            is_used,
            _pipes: pipes,
        })
    }

    /// It gets one question at a time until it has answered, which a program that buffers never does.
    pub fn has_room(&self) -> bool {
        let by_time = |cost: Duration| (AHEAD_TIME.div_duration_f64(cost) as usize).max(2);
        let depth = self
            .cost
            .map_or(1, by_time)
            .min(AHEAD_BYTES / (OUTPUT_BYTES + self.answer_bytes))
            .clamp(1, MOST_AHEAD);
        self.tickets.len() < depth && self.unwritten.len() < AHEAD_BYTES
    }

    pub fn ask(&mut self, ticket: Ticket, line: &[u8], now: Instant) {
        if self.tickets.is_empty() {
            self.progressed = now;
        }
        self.tickets.push_back(ticket);
        self.unwritten.extend_from_slice(line);
        self.unwritten.push(b'\n');
        self.is_used = true;
    }

    /// What finds no room stays for the next call. If the program has closed its input, its end will tell.
    pub fn flush(&mut self) {
        if let Some(place) = self.writes.try_reserve().ok().filter(|_| !self.unwritten.is_empty()) {
            place.send(std::mem::take(&mut self.unwritten));
        }
    }

    /// Gives the time that it was busy with them.
    pub fn note_answers(&mut self, lines: &[Vec<u8>], now: Instant) -> Result<Duration, String> {
        if let Some(extra) = lines.get(self.tickets.len()) {
            return Err(format!(
                "wrote {}, which answers nothing, so earlier outputs may belong to other inputs. It should write one line for each that it reads, and anything else to standard error",
                show(extra)
            ));
        }
        let busy = now - std::mem::replace(&mut self.progressed, now);
        let cost = busy / lines.len() as u32;
        self.cost = Some(self.cost.map_or(cost, |old| (old + cost) / 2));
        // Each item of a list may be an output.
        let bytes = |line: &Vec<u8>| {
            line.len()
                + if line.starts_with(b"[") {
                    OUTPUT_BYTES * line.iter().filter(|&&byte| byte == b',').count()
                } else {
                    0
                }
        };
        self.answer_bytes =
            (self.answer_bytes / 2).max(lines.iter().map(bytes).sum::<usize>() / lines.len());
        Ok(busy)
    }

    pub fn stall(&self, timeout: Duration, now: Instant) -> Option<String> {
        let advice = if self.cost.is_none() {
            format!(". {FLUSH_ADVICE}. If it is slow to start, raise --stall-timeout")
        } else {
            String::new()
        };
        (!self.tickets.is_empty() && now - self.progressed >= timeout)
            .then(|| format!("gave no answer within {timeout:?}{advice}"))
    }

    /// For one whose output has ended. Says what became of it.
    pub async fn bury(&mut self) -> String {
        // It may close its output a moment before it exits.
        tokio::time::sleep(Duration::from_millis(2)).await;
        self.kill();
        match tokio::time::timeout(Duration::from_millis(100), self.child.wait()).await {
            Ok(Ok(status)) if status.signal() != Some(Signal::KILL.as_raw()) => {
                format!("ended ({status})")
            }
            _ => "was killed, or closed its output".into(),
        }
    }

    /// There is an id only until it has been waited for, so the group is still its own.
    fn kill(&self) {
        self.child
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .inspect(|&group| _ = kill_process_group(group, Signal::KILL));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn write(mut stdin: ChildStdin, mut queue: mpsc::Receiver<Vec<u8>>) {
    while let Some(bytes) = queue.recv().await
        && stdin.write_all(&bytes).await.is_ok()
    {}
}

async fn read(number: u64, mut stdout: ChildStdout, most: usize, reports: mpsc::Sender<Report>) {
    let mut buffer = Vec::new();
    let end = loop {
        buffer.reserve(64 << 10);
        let Ok(count @ 1..) = stdout.read_buf(&mut buffer).await else { break String::new() };
        let end = buffer
            .iter()
            .rev()
            .take(count)
            .position(|&byte| byte == b'\n')
            .map(|back| buffer.len() - back - 1);
        if buffer
            .split(|&byte| byte == b'\n')
            .take(usize::from(buffer.len() > most))
            .any(|line| line.len() > most)
        {
            break format!("wrote a line of over {most} bytes");
        }
        let Some(end) = end else { continue };
        let lines = buffer[..end]
            .split(|&byte| byte == b'\n')
            .map(|line| line.strip_suffix(b"\r").unwrap_or(line).to_vec())
            .collect();
        buffer.drain(..=end);
        reports.send(Report(number, Ok(lines))).await.ok();
    };
    reports.send(Report(number, Err(end))).await.ok();
}
