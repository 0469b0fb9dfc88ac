//! Latency and failover, in milliseconds, at 1,000 samples a second.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::Signal;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinHandle;

use super::SIZE;
use crate::measure::Distribution;
use crate::peers::measurement::{Measurement, Meter};
use crate::peers::payload::{Payload, SequenceCheck};
use crate::peers::systems::{Publisher, Replicated, Start, Subscriber, System};

const INTERVAL: Duration = Duration::from_millis(1);
const SAMPLES: u32 = 3000;
const SAMPLES_AROUND_FAULT: u32 = 300;

/// Ticks every `INTERVAL`, by a timerfd. Tokio's own timers are late by up to a millisecond, which
/// is more than what is measured.
struct PreciseTicker {
    timer: Receiver,
    /// When the timer was set. The first tick comes one interval later.
    started: Instant,
    /// Ticks that have fired and that `tick` has not yet returned for.
    untaken: u64,
}

impl PreciseTicker {
    fn start() -> Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?;
        let every = INTERVAL.try_into()?;
        let started = Instant::now();
        timerfd_settime(
            &timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: every, it_value: every },
        )?;
        Ok(Self { timer: Receiver::from_owned_fd_unchecked(timer)?, started, untaken: 0 })
    }

    /// Waits for the next tick. Ticks that were missed come at once.
    async fn tick(&mut self) -> Result<()> {
        if self.untaken == 0 {
            let mut count = [0; 8];
            self.timer.read_exact(&mut count).await?;
            self.untaken = u64::from_ne_bytes(count);
        }
        self.untaken -= 1;
        Ok(())
    }
}

/// Spawns a task that takes `samples` samples, and returns when each arrived.
fn arrivals(mut subscriber: impl Subscriber, samples: u32) -> JoinHandle<Result<Vec<Instant>>> {
    tokio::spawn(async move {
        let mut audit = SequenceCheck::new(1, SIZE);
        let mut times = Vec::new();
        for _ in 0..samples {
            subscriber.next(|payload| audit.check(payload)).await??;
            times.push(Instant::now());
        }
        Ok(times)
    })
}

/// The median time from when each sample was meant to be sent until its delivery.
pub async fn latency(system: impl System) -> Result<Measurement> {
    let mut publisher = system.publisher().await?;
    let arrivals = arrivals(system.subscriber(Start::Now).await?, SAMPLES);
    let meter = Meter::start(system.servers())?;
    let publishing = tokio::spawn(async move {
        let mut ticker = PreciseTicker::start()?;
        let mut payload = Payload::new(0, SIZE);
        for _ in 0..SAMPLES {
            ticker.tick().await?;
            publisher.send(payload.next()).await?;
        }
        publisher.settle(0).await.map(|()| (ticker.started, publisher))
    });
    let (started, _connected) = publishing.await??;
    let delays = arrivals
        .await??
        .into_iter()
        .zip(1..)
        .map(|(at, tick)| (at - (started + INTERVAL * tick)).as_secs_f64() * 1e3);
    Ok(Measurement {
        value: Distribution::of(delays).expect("there are samples").interpolated_median(),
        ..meter.stop(SAMPLES.into())?
    })
}

/// The longest pause in deliveries when the leader gets `signal`. The longest pause in
/// acknowledgements is printed too.
pub async fn failover(system: impl Replicated, signal: Signal) -> Result<Measurement> {
    let (mut publisher, subscriber, leader) = system.failover_clients().await?;
    let arrivals = arrivals(subscriber, 2 * SAMPLES_AROUND_FAULT);
    let mut acknowledged = Vec::new();
    let mut ticker = PreciseTicker::start()?;
    let mut payload = Payload::new(0, SIZE);
    for number in 0..2 * SAMPLES_AROUND_FAULT {
        ticker.tick().await?;
        if number == SAMPLES_AROUND_FAULT {
            system.signal(leader, signal)?;
        }
        publisher.send(payload.next()).await?;
        publisher.settle(0).await?;
        acknowledged.push(Instant::now());
    }

    eprintln!("  no acknowledgement for {:.0} ms", longest_gap_ms(&acknowledged));
    Ok(Measurement::value_only(longest_gap_ms(&arrivals.await??)))
}

/// The longest time between two successive instants.
pub fn longest_gap_ms(times: &[Instant]) -> f64 {
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3).fold(0.0, f64::max)
}
