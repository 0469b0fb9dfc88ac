//! The signals, and the closing of standard input, that tell a long-running command to stop.
//!
//! `STOP_WITH_STDIN` names an environment variable. A parent process sets it so that its child stops when
//! the parent's pipe closes, and so does not outlive the parent.

use std::io;

use tidings_node::runtime::STOP_WITH_STDIN;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Outcome, Status};

/// Catches SIGINT and SIGTERM from this call on. The future gives the exit status for whichever
/// comes first.
pub fn signalled() -> Outcome<impl Future<Output = Status>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => Status::Interrupted,
            _ = terminate.recv() => Status::Terminated,
        }
    })
}

/// Like [`signalled`], but the future is also ready once standard input has closed under
/// [`STOP_WITH_STDIN`].
pub fn interruption() -> Outcome<impl Future<Output = ()>> {
    let signalled = signalled()?;
    Ok(async move {
        tokio::select! {
            _ = signalled => {}
            () = stdin_closed() => {}
        }
    })
}

/// The two ways in which a node ends. The first future is ready on SIGTERM, when the node should
/// hand over its work. The second is ready on a second SIGTERM, or on any other [`interruption`],
/// when the node should just stop.
pub fn leave_and_stop() -> Outcome<(impl Future<Output = ()>, impl Future<Output = ()>)> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Each of these two streams sees every SIGTERM.
    let mut terminate_to_leave = signal(SignalKind::terminate())?;
    let mut terminate_to_stop = signal(SignalKind::terminate())?;
    let leave = async move {
        terminate_to_leave.recv().await;
    };
    let second_terminate = async move {
        terminate_to_stop.recv().await;
        terminate_to_stop.recv().await;
    };
    let stop = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            () = second_terminate => {}
            () = stdin_closed() => {}
        }
    };
    Ok((leave, stop))
}

/// Catches SIGHUP from this call on, so that it does not end the process. The returned closure
/// installs the handler, which then runs on every SIGHUP, even one that came earlier.
pub fn on_hangup<F: Fn() + Send + 'static>() -> Outcome<impl FnOnce(F)> {
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(|act: F| {
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                act();
            }
        });
    })
}

/// Runs `work`, but drops it on an [`interruption`]. Dropping it stops any nodes that it started,
/// and removes its temporary files.
pub async fn unless_interrupted(work: impl Future<Output = Outcome>) -> Outcome {
    tokio::select! {
        biased;
        () = interruption()? => Err(Failure::failed("interrupted")),
        outcome = work => outcome,
    }
}

/// Ready once standard input has closed, and never unless [`STOP_WITH_STDIN`] is set.
async fn stdin_closed() {
    if std::env::var_os(STOP_WITH_STDIN).is_none() {
        return std::future::pending().await;
    }
    tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await.ok();
}
