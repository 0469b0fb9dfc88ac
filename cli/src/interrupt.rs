//! When a long-running command should stop.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Outcome, Status};

/// With this variable set, standard input closing counts as an interruption, so that a node never
/// outlives the process that started it.
pub const STOP_WITH_STDIN: &str = "TIDINGS_STOP_WITH_STDIN";

/// Ready once SIGINT or SIGTERM has arrived, at any time after this call.
pub fn signalled() -> Outcome<impl Future<Output = Status>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => Status::Interrupted,
            _ = terminate.recv() => Status::Terminated,
        }
    })
}

/// The same, or once standard input has closed under [`STOP_WITH_STDIN`].
pub fn interruption() -> Outcome<impl Future<Output = ()>> {
    let signalled = signalled()?;
    Ok(async move {
        tokio::select! {
            _ = signalled => {}
            _ = stdin_closed(), if std::env::var_os(STOP_WITH_STDIN).is_some() => {}
        }
    })
}

/// Drops `work` on a signal, which stops its nodes and removes its files.
pub async fn unless_interrupted(work: impl Future<Output = Outcome>) -> Outcome {
    tokio::select! {
        biased;
        () = interruption()? => Err(Failure::failed("interrupted")),
        outcome = work => outcome,
    }
}

async fn stdin_closed() {
    tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await.ok();
}
