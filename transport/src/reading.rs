//! Has an endpoint read its socket before its connections run.
//!
//! quinn reads for 50 µs in each round of the scheduler. With thousands of busy connections a round
//! is long, so the socket overflows, their acknowledgements are lost, they resend, and the rounds
//! grow longer still.

use std::future::poll_fn;
use std::io;
use std::net::UdpSocket;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};

/// A poll that took this long probably ran out of time, and not of packets.
const FULL_POLL: Duration = Duration::from_micros(40);
const MOST_POLLS_PER_ROUND: usize = 64;

/// For one endpoint, whose own driver is the first task that it spawns.
#[derive(Debug, Default)]
pub struct ReadingFirst {
    has_spawned: AtomicBool,
}

impl Runtime for ReadingFirst {
    #[allow(clippy::disallowed_methods, reason = "this is no core")]
    fn spawn(&self, mut task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        if self.has_spawned.swap(true, Ordering::Relaxed) {
            return TokioRuntime.spawn(task);
        }
        tokio::spawn(poll_fn(move |context| {
            let mut polls = 0;
            loop {
                let (started, poll) = (Instant::now(), task.as_mut().poll(context));
                polls += 1;
                if poll.is_ready() || polls == MOST_POLLS_PER_ROUND || started.elapsed() < FULL_POLL
                {
                    return poll;
                }
            }
        }));
    }

    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(at)
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }
}
