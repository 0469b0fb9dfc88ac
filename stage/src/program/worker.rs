//! One process of a program, and the requests that it has yet to answer.
//!
//! The engine writes request lines to a [`Worker`], and gets the lines that it writes back as
//! [`Report`]s on a channel that all workers share. Answers come in the order of the requests.
//!
//! Unless its program has checkpoints, a worker is given its requests in **rounds**, and its
//! answers count only once it has given all of a round's. A missing line would otherwise shift
//! answers to other inputs. For a program that has them, a checkpoint serves the same purpose.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::value::RawValue;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::first_read::FirstRead;
use super::line_protocol::{describe_extra_line, restore_request};
use super::pipes::{Report, read_output, write_input};
use super::quiet_check::QuietCheck;
use crate::cpu_gate::Turn;
use crate::outcome::Verdict;
use crate::plan::{Plan, Protocol};
use crate::samples::OUTPUT_OVERHEAD_BYTES;

/// A worker is sent as many requests as it answers in about this long, so that little is stuck
/// behind it if it turns slow.
const PIPELINE_TIME: Duration = Duration::from_millis(30);
/// The bound on a worker's unwritten requests, and on the expected size of its pending answers.
const MAX_PIPELINE_BYTES: usize = 256 << 10;
const MAX_PIPELINE_DEPTH: usize = 1024;
/// Extra room in the write queue for restore requests, which ignore the pipeline's depth.
const SPARE_WRITES: usize = 16;
/// Workers' pipes are not read while this many reports wait.
const MAX_QUEUED_REPORTS: usize = 64;
const FLUSH_ADVICE: &str = "If it buffers its output, have it flush each line: python -u, print(…, flush=True), flush(stdout()) in R, or stdbuf -oL";

/// What a line that was sent to a worker asked for, and so what its answer means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// The outputs of the job with this id.
    Job(u64),
    /// An input that was answered before, which shows whether the program still works.
    Canary,
    /// The program's state as it is before the job with this id.
    Checkpoint(u64),
    /// A restore, or a request whose answer is no longer wanted.
    Ignored,
}

/// Starts workers, each with a new id, and receives the reports of them all.
pub struct Launcher {
    plan: Arc<Plan>,
    attempts: u64,
    report_sender: mpsc::Sender<Report>,
    reports: mpsc::Receiver<Report>,
}

impl Launcher {
    pub fn new(plan: Arc<Plan>) -> Self {
        let (report_sender, reports) = mpsc::channel(MAX_QUEUED_REPORTS);
        Self { plan, attempts: 0, report_sender, reports }
    }

    /// How many workers the launcher has started or failed to start.
    pub fn attempts(&self) -> u64 {
        self.attempts
    }

    /// Starts the program of `path`, and has it restore `checkpoint` if there is one.
    pub fn start(
        &mut self,
        path: usize,
        checkpoint: Option<&RawValue>,
        now: Instant,
    ) -> Result<Worker, String> {
        self.attempts += 1;
        let mut worker = Worker::start(self.attempts, path, &self.plan, self.report_sender.clone())
            .map_err(|error| {
                format!("{:?} cannot be started: {error}", self.plan.paths[path][0])
            })?;
        if let Some(state) = checkpoint {
            worker.restore(state, now);
        }
        Ok(worker)
    }

    /// Waits for a report from any worker, even one that has been dropped. It is safe to cancel.
    pub async fn next_report(&mut self) -> Option<Report> {
        self.reports.recv().await
    }
}

/// One running process. Dropping it kills the process, with all that the process has started.
pub struct Worker {
    id: u64,
    child: Child,
    /// Has the process killed too if this one is.
    _watched: crate::reaper::Watched,
    /// The queue to the task that writes the process's input. `None` once the input is closed.
    writes: Option<mpsc::Sender<Vec<u8>>>,
    /// The request lines that are not in that queue yet.
    unwritten: Vec<u8>,
    /// The requests that have no answer yet, oldest first.
    pending: VecDeque<Request>,
    works_in_rounds: bool,
    /// True once the present round has been flushed, after which it takes no more requests.
    is_round_sent: bool,
    /// The present round's answers so far, each with its job's id.
    round_answers: Vec<(u64, Verdict)>,
    has_finished_round: bool,
    /// `None` under the `json` protocol, where a stray line is no valid answer.
    quiet_check: Option<QuietCheck>,
    /// When the last answer came, or the request that ended the worker's idleness was made.
    last_progress_at: Instant,
    /// A moving average. `None` until the worker has answered.
    time_per_answer: Option<Duration>,
    /// An estimate, which falls only by half at a time.
    bytes_per_answer: usize,
    has_had_request: bool,
    /// The least and the most requests that the worker may have pending.
    depths: (usize, usize),
    /// Under a processing cap, it is there until the program is seen to have started.
    first_read: Option<FirstRead>,
    /// When that was seen, or else when the process was spawned.
    started_at: Instant,
    /// The turn at the stage's gate, if it has one, for the present round or the last.
    turn: Option<Turn>,
    _pipe_tasks: JoinSet<()>,
}

impl Worker {
    /// Spawns the program of `path` in a process group of its own, so that it can be killed with
    /// its children. One task writes its input, and another sends its output to `reports`.
    fn start(id: u64, path: usize, plan: &Plan, reports: mpsc::Sender<Report>) -> io::Result<Self> {
        let arguments = &plan.paths[path];
        let mut command = Command::new(&arguments[0]);
        if let Some(directory) = &plan.directory {
            command.current_dir(directory);
        }
        let mut child = command
            .args(&arguments[1..])
            .envs(plan.environment.iter().cloned())
            .env("TIDINGS_STAGE", &plan.name)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let stdin = child.stdin.take().expect("it is piped");
        let stdout = child.stdout.take().expect("it is piped");
        let (writes, write_queue) = mpsc::channel(MAX_PIPELINE_DEPTH + SPARE_WRITES);
        let is_written = Arc::new(AtomicBool::new(false));
        let watch = plan.cap.as_ref().map(|_| FirstRead::watch(&stdin, is_written.clone()));
        // A cap times one job at a time. A slow worker takes no more from a queue or a gate than it must.
        let takes_turns = plan.cpu_gate.is_some() || plan.is_on_demand();
        let depths = match plan.cap {
            Some(_) => (1, 1),
            None => (if takes_turns { 1 } else { 2 }, MAX_PIPELINE_DEPTH),
        };
        let mut pipe_tasks = JoinSet::new();
        pipe_tasks.spawn(write_input(stdin, write_queue, is_written));
        pipe_tasks.spawn(read_output(id, stdout, plan.max_line_bytes, reports));
        Ok(Self {
            id,
            _watched: crate::reaper::Watched::new(child.id()),
            child,
            writes: Some(writes),
            unwritten: Vec::new(),
            pending: VecDeque::new(),
            works_in_rounds: !plan.has_checkpoints() || plan.cpu_gate.is_some(),
            is_round_sent: false,
            round_answers: Vec::new(),
            has_finished_round: false,
            quiet_check: (plan.protocol == Protocol::Lines)
                .then(|| QuietCheck::new(Instant::now())),
            last_progress_at: Instant::now(),
            time_per_answer: None,
            bytes_per_answer: 0,
            has_had_request: false,
            depths,
            // A program whose start cannot be watched is timed from its first request.
            first_read: watch.and_then(Result::ok),
            started_at: Instant::now(),
            turn: None,
            _pipe_tasks: pipe_tasks,
        })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// The requests that have no answer yet, oldest first.
    pub fn pending(&self) -> &VecDeque<Request> {
        &self.pending
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether the worker is idle, and has been for so long that any line too many should have come.
    pub fn is_quiet(&self, now: Instant) -> bool {
        let time_per_answer = self.quiet_check.as_ref().and(self.time_per_answer);
        self.is_idle()
            && time_per_answer
                .is_none_or(|time| now - self.last_progress_at >= QuietCheck::pause(time))
    }

    /// Whether the process has ever been sent a request. If not, it still has the state that it
    /// started with.
    pub fn has_had_request(&self) -> bool {
        self.has_had_request
    }

    pub fn has_answered(&self) -> bool {
        self.time_per_answer.is_some()
    }

    /// Whether the worker has answered a whole round of requests, so that some of its outputs may
    /// already be stored.
    pub fn has_finished_round(&self) -> bool {
        self.has_finished_round
    }

    /// Whether the worker may be sent another request. Until its first answer it gets only one, so
    /// a program that buffers its output is found out by a stall.
    pub fn has_room(&self, now: Instant) -> bool {
        if let (Some(check), Some(time)) = (&self.quiet_check, self.time_per_answer)
            && self.is_idle()
            && check.is_due(time, now)
            && !self.is_quiet(now)
        {
            return false;
        }
        if self.works_in_rounds && self.is_round_sent && !self.is_idle() {
            return false;
        }
        let depth_by_time = match self.time_per_answer {
            Some(time) => (PIPELINE_TIME.div_duration_f64(time) as usize).max(self.depths.0),
            None => 1,
        };
        let depth_by_bytes = MAX_PIPELINE_BYTES / (OUTPUT_OVERHEAD_BYTES + self.bytes_per_answer);
        let depth = depth_by_time.min(depth_by_bytes).clamp(1, self.depths.1);
        self.pending.len() < depth && self.unwritten.len() < MAX_PIPELINE_BYTES
    }

    /// Queues a request's line for the next [`flush`](Self::flush).
    pub fn send(&mut self, request: Request, line: &[u8], now: Instant) {
        if self.is_quiet(now)
            && let Some(check) = &mut self.quiet_check
        {
            check.note_passed(now);
        }
        if self.is_idle() {
            self.last_progress_at = now;
            self.is_round_sent = false;
        }
        self.pending.push_back(request);
        self.unwritten.extend_from_slice(line);
        self.unwritten.push(b'\n');
        self.has_had_request = true;
    }

    /// Queues a request to replace the program's state with a checkpoint.
    pub fn restore(&mut self, state: &RawValue, now: Instant) {
        self.send(Request::Ignored, &restore_request(state), now);
    }

    /// Passes the queued lines on to be written, and closes the round. If the write queue is full,
    /// they stay for the next call. If the program has closed its input, its exit will report that.
    pub fn flush(&mut self) {
        self.is_round_sent = true;
        if !self.unwritten.is_empty()
            && let Some(writes) = &self.writes
            && let Ok(permit) = writes.try_reserve()
        {
            permit.send(std::mem::take(&mut self.unwritten));
        }
    }

    /// Closes the program's input, after the lines that have been flushed.
    pub fn close_input(&mut self) {
        self.writes = None;
        self.first_read = None;
        self.turn = None;
    }

    /// The ids of the jobs that the worker was given and whose answers do not count yet.
    pub fn open_jobs(&self) -> impl Iterator<Item = u64> {
        let unanswered = self.pending.iter().filter_map(|&request| match request {
            Request::Job(id) => Some(id),
            _ => None,
        });
        self.round_answers.iter().map(|&(id, _)| id).chain(unanswered)
    }

    /// Discards the round's answers so far, and those still to come for every pending request.
    pub fn ignore_pending(&mut self) {
        self.round_answers.clear();
        for request in &mut self.pending {
            *request = Request::Ignored;
        }
    }

    /// Updates the worker's estimates from newly written lines, and returns the time that it spent
    /// on them. It is an error if they outnumber the pending requests.
    pub fn measure_answers(&mut self, lines: &[Vec<u8>], now: Instant) -> Result<Duration, String> {
        debug_assert!(!lines.is_empty(), "a report has at least one line");
        if let Some(extra) = lines.get(self.pending.len()) {
            return Err(describe_extra_line(extra));
        }
        self.first_read = None;
        let busy = now - self.last_progress_at;
        self.last_progress_at = now;
        let time = busy / lines.len() as u32;
        self.time_per_answer = Some(self.time_per_answer.map_or(time, |old| (old + time) / 2));
        let bytes: usize = lines.iter().map(|line| estimate_output_bytes(line)).sum();
        self.bytes_per_answer = (self.bytes_per_answer / 2).max(bytes / lines.len());
        Ok(busy)
    }

    /// Removes the oldest pending request, which has now been answered.
    pub fn pop_pending(&mut self) -> Option<Request> {
        self.pending.pop_front()
    }

    /// Keeps a job's verdict until its round is complete.
    pub fn hold_answer(&mut self, job: u64, verdict: Verdict) {
        self.round_answers.push((job, verdict));
    }

    /// Takes the answers that are held, whether or not their round is complete.
    pub fn take_held_answers(&mut self) -> Vec<(u64, Verdict)> {
        std::mem::take(&mut self.round_answers)
    }

    /// Takes the round's answers if all have come. Otherwise the list is empty.
    pub fn take_complete_round(&mut self) -> Vec<(u64, Verdict)> {
        if !self.is_idle() || self.round_answers.is_empty() {
            return Vec::new();
        }
        self.has_finished_round = true;
        self.take_held_answers()
    }

    /// Whether the worker is in a round for which it has a turn at the stage's gate.
    pub fn is_in_turn(&self) -> bool {
        self.turn.is_some() && !self.is_idle()
    }

    /// Gives the worker a turn, or with `None` gives its last one back.
    pub fn set_turn(&mut self, turn: Option<Turn>) {
        self.turn = turn;
    }

    /// The job that the worker is at, if it has been for longer than `limit`. The time that its program
    /// takes to start does not count.
    pub fn job_over(&mut self, limit: Duration, now: Instant) -> Option<u64> {
        let Some(&Request::Job(id)) = self.pending.front() else { return None };
        if self.first_read.take_if(|first_read| first_read.has_happened()).is_some() {
            self.started_at = now;
        }
        let time = now.saturating_duration_since(self.last_progress_at.max(self.started_at));
        (self.first_read.is_none() && time > limit).then_some(id)
    }

    /// If the worker has owed an answer for `timeout`, the problem to report: a clause that
    /// completes a message which begins "the program".
    pub fn check_stall(&self, timeout: Duration, now: Instant) -> Option<String> {
        if self.is_idle() || now - self.last_progress_at < timeout {
            return None;
        }
        let mut problem = format!("gave no answer within {timeout:?}");
        if !self.has_answered() {
            problem += &format!(". {FLUSH_ADVICE}. If it is slow to start, raise --stall-timeout");
        }
        Some(problem)
    }

    /// Kills and waits for a process whose output has closed. Returns a clause that says how it
    /// ended.
    pub async fn reap(&mut self) -> String {
        // A process may close its output a moment before it exits.
        tokio::time::sleep(Duration::from_millis(2)).await;
        self.kill();
        match tokio::time::timeout(Duration::from_millis(100), self.child.wait()).await {
            Ok(Ok(status)) if status.signal() != Some(Signal::KILL.as_raw()) => {
                format!("ended ({status})")
            }
            _ => "was killed, or closed its output".into(),
        }
    }

    /// Kills the process group. The child has an id only until it has been waited for, so that id
    /// cannot have passed to another group.
    fn kill(&self) {
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// About how much memory an answer's outputs take. Each item of a JSON list may be an output.
fn estimate_output_bytes(line: &[u8]) -> usize {
    if !line.starts_with(b"[") {
        return line.len();
    }
    let commas = line.iter().filter(|&&byte| byte == b',').count();
    line.len() + OUTPUT_OVERHEAD_BYTES * commas
}
