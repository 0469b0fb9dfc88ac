//! What `sub` does with each sample, and when the sample counts as done.
//!
//! A sample is acknowledged, or passed by the cursor file, only after it has been written out or
//! its command has succeeded.

use std::ffi::OsString;
use std::time::Duration;

use tidings_client::{Event, Sample, Subscription};

use super::consumer_flags::ConsumerFlags;
use super::cursor_file::CursorFile;
use super::exec::{Script, Verdict};
use super::output::Output;
use super::pipe::Pipe;
use crate::failure::{Failure, Outcome};
use crate::output::{note, show_duration};

/// A durable subscription's output is flushed, and so acknowledged, at least once in this many
/// samples.
const MAX_UNFLUSHED: usize = 1024;

/// An idle subscription's cursor file is brought up to date this often.
const SAVE_IDLE_EVERY: Duration = Duration::from_secs(1);

/// Where the samples of `sub` go, and where its position is kept.
pub struct Sink {
    output: Output,
    /// Standard output, if that is a pipe, samples are printed to it, and a position is being kept.
    pipe: Option<Pipe>,
    /// The script of `--exec`. Without one, samples are printed.
    command: Option<Script>,
    /// Whether the cluster keeps the position, as for a durable subscription or group.
    is_durable: bool,
    file: Option<CursorFile>,
    /// Samples that are done once the output is flushed: every one that is yet to be acknowledged, or
    /// for a cursor file just the last. At `MAX_UNFLUSHED` the output is flushed.
    unflushed: Vec<Sample>,
    /// How many samples have been handled, not counting those that a hot standby got.
    count: u64,
}

impl Sink {
    pub fn new(
        output: Output,
        command: Option<OsString>,
        file: Option<CursorFile>,
        consumer: &ConsumerFlags,
    ) -> Self {
        let is_durable = consumer.is_durable();
        let keeps_position = is_durable || file.is_some();
        Self {
            output,
            pipe: if keeps_position && command.is_none() { Pipe::of_stdout() } else { None },
            command: command.map(|text| Script::new(text, consumer.ack_timeout())),
            is_durable,
            file,
            unflushed: Vec::new(),
            count: 0,
        }
    }

    /// How many samples have been handled, for `--count`.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether there is a position to save or a command to stop before the process may exit.
    pub fn needs_orderly_exit(&self) -> bool {
        self.is_durable || self.file.is_some() || self.command.is_some()
    }

    /// Waits for the subscription's next event. While none is ready, flushes the output and keeps the
    /// cursor file up to date.
    pub async fn next_event(&mut self, subscription: &mut Subscription) -> Outcome<Option<Event>> {
        let mut pause = Duration::ZERO;
        loop {
            tokio::select! {
                biased;
                event = subscription.next() => return Ok(event.transpose()?),
                () = std::future::ready(()), if pause.is_zero() => {}
                () = tokio::time::sleep(pause), if !pause.is_zero() && self.file.is_some() => {}
            }
            let until_save_is_due =
                self.file.as_ref().map_or(Duration::ZERO, CursorFile::time_until_due);
            if until_save_is_due.is_zero() {
                self.save(subscription)?;
                pause = SAVE_IDLE_EVERY;
            } else {
                self.output.flush()?;
                pause = until_save_is_due;
            }
        }
    }

    /// Reports an event that is not a sample.
    pub fn report(&mut self, event: &Event) -> Outcome {
        Ok(self.output.event(event)?)
    }

    /// Prints a sample or runs the command on it, and moves the position past it when that is due.
    pub async fn handle_sample(&mut self, sample: Sample) -> Outcome {
        let counts = !sample.is_standby();
        if let Some(command) = &mut self.command {
            self.output.flush()?;
            let verdict = command.run(&sample).await;
            match verdict.inspect_err(|_| tidings_client_core::return_unstarted(&sample))? {
                Verdict::Succeeded => {}
                Verdict::Failed(status) => return reject(sample, &status).await,
                Verdict::PutOff(delay, reason) => {
                    let (topic, wait) = (sample.topic(), show_duration(delay));
                    note(format_args!("the command put off {topic:?} for {wait}: {reason:?}"));
                    return Ok(sample.refuse_for(reason, delay).await?);
                }
                Verdict::GivenUp(reason) => {
                    note(format_args!("the command gave up on {:?}: {reason:?}", sample.topic()));
                    return Ok(sample.give_up(reason).await?);
                }
            }
            if self.is_durable {
                sample.ack().await?;
            }
        } else {
            self.print(&sample)?;
        }
        self.count += u64::from(counts);
        if !self.is_durable {
            self.unflushed.clear();
        }
        if self.file.is_some() || self.is_durable && self.command.is_none() {
            self.unflushed.push(sample);
        }
        debug_assert!(self.unflushed.len() <= MAX_UNFLUSHED, "a full list is flushed at once");
        if self.is_flush_due() {
            self.flush()?;
        }
        Ok(())
    }

    /// Whether to acknowledge or save the written samples now, rather than gather more. That is so once a
    /// pipe's reader has taken a durable subscription's sample, at `MAX_UNFLUSHED`, and when the cursor
    /// file is due, which under `--exec` is after every sample.
    fn is_flush_due(&self) -> bool {
        let is_taken_by_reader = self.is_durable && self.pipe.is_some();
        let is_save_due =
            |file: &CursorFile| self.command.is_some() || file.time_until_due().is_zero();
        is_taken_by_reader
            || self.unflushed.len() >= MAX_UNFLUSHED
            || self.file.as_ref().is_some_and(is_save_due)
    }

    /// Writes a sample, and with a pipe waits until the reader has taken it. If the reader never does, the
    /// sample is given back as not begun, so that it does not count as a failed attempt.
    fn print(&mut self, sample: &Sample) -> Outcome {
        let mut written = self.output.sample(sample);
        if let Some(pipe) = &self.pipe {
            written = written.and_then(|()| self.output.flush()).and_then(|()| pipe.await_reader());
            if written.is_err() {
                tidings_client_core::return_unstarted(sample);
            }
        }
        Ok(written?)
    }

    /// Writes out what is buffered, and only then acknowledges those samples or saves their cursor.
    pub fn flush(&mut self) -> Outcome {
        // A pipe's reader has taken those samples already, and may have gone since.
        if self.pipe.is_none() {
            self.output.flush()?;
        }
        for sample in self.unflushed.drain(..) {
            match &mut self.file {
                Some(file) => file.save(sample.cursor())?,
                None => sample.send_ack()?,
            }
        }
        Ok(())
    }

    /// Flushes, and saves the subscription's own cursor in the file. Call this only after the
    /// subscription has been asked for another event, since only then does that cursor cover every
    /// sample that was taken.
    pub fn save(&mut self, from: &Subscription) -> Outcome {
        self.output.flush()?;
        if let Some((file, cursor)) = self.file.as_mut().zip(from.cursor()) {
            self.unflushed.clear();
            file.save(cursor)?;
        }
        self.flush()
    }
}

/// Deals with a sample whose command failed. A shared group gets it back for another attempt, and any other
/// subscription ends with an error.
async fn reject(sample: Sample, status: &str) -> Outcome {
    let problem = format!("the command failed on {:?} ({status})", sample.topic());
    if sample.attempt().is_none() {
        return Err(Failure::failed(format!("{problem}, so that sample is not acknowledged")));
    }
    note(problem);
    Ok(sample.refuse(format!("its command failed ({status})")).await?)
}
