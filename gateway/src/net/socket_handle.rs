//! Connects one socket's task to the gateway's core, which runs on another thread.
//!
//! Events reach the core through one bounded channel that all sockets share. The core's actions wait in a
//! mailbox for each socket, so that the core never blocks on a slow client.

use std::convert::Infallible;
use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};

use tidings_protocol::access::LoginAttempt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf, WriteHalf};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::{HttpRequest, Rejection, Reply, SocketAction, SocketEvent, SocketId};

/// The most bytes in one `Received` event.
const READ_BYTES: usize = 32 << 10;
/// A socket is not read while the core has yet to act on this much of it, since the core may be about to pause it.
const MAX_UNHANDLED_BYTES: usize = 256 << 10;
/// How long a client has, after the core closes its socket, to read the last output and to close its own side.
const LINGER_TIME: Duration = Duration::from_secs(2);

/// An event on its way to the core's thread.
pub struct Notification {
    pub event: SocketEvent,
    /// The socket's mailbox, which comes only with the `Opened` event.
    pub mailbox: Option<Arc<Mailbox>>,
}

#[derive(Default)]
struct MailboxState {
    /// Output that waits to be written. The core bounds it by counting `Written` events.
    bytes: BytesMut,
    response: Option<Box<Result<Reply, Rejection>>>,
    /// How much has been read from the socket, and has not yet been through a turn of the core.
    unhandled_bytes: usize,
    is_paused: bool,
    is_closed: bool,
    /// One waker is enough, since one task serves a socket at a time.
    waker: Option<Waker>,
}

/// Holds the core's actions for one socket until the socket's task takes them.
#[derive(Default)]
pub struct Mailbox(Mutex<MailboxState>);

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, MailboxState> {
        self.0.lock().expect("nothing panics under the lock")
    }

    /// Records an action, and wakes the socket's task.
    pub fn post(&self, action: SocketAction) {
        let mut state = self.lock();
        match action {
            SocketAction::Write(bytes) => state.bytes.unsplit(bytes.into()),
            SocketAction::Pause(is_paused) => state.is_paused = is_paused,
            SocketAction::Respond(response) => state.response = Some(response.into()),
            SocketAction::Close => state.is_closed = true,
        }
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Notes that the core has acted on `bytes` more of the input, and wakes the socket's task if it had
    /// stopped reading to wait for that.
    pub fn note_handled(&self, bytes: usize) {
        let mut state = self.lock();
        let was_held = state.unhandled_bytes >= MAX_UNHANDLED_BYTES;
        state.unhandled_bytes -= bytes;
        if was_held && let Some(waker) = state.waker.take() {
            drop(state);
            waker.wake();
        }
    }

    /// Waits until `take` returns a value. It is tried again each time that the task is woken.
    fn wait_for<T>(
        &self,
        take: impl Fn(&mut MailboxState) -> Option<T>,
    ) -> impl Future<Output = T> {
        poll_fn(move |context| {
            let mut state = self.lock();
            if let Some(value) = take(&mut state) {
                return Poll::Ready(value);
            }
            state.waker = Some(context.waker().clone());
            Poll::Pending
        })
    }
}

/// The socket thread's end of the channel to the core. It also numbers the sockets.
pub struct EventSender {
    sender: mpsc::Sender<Notification>,
    next_id: AtomicU64,
}

impl EventSender {
    pub fn new(sender: mpsc::Sender<Notification>) -> Self {
        Self { sender, next_id: AtomicU64::new(0) }
    }

    /// Sends an event, and waits if the channel is full. That is rare, so the waiting future is boxed to
    /// keep every connection's task small.
    async fn send(&self, event: SocketEvent, mailbox: Option<Arc<Mailbox>>) {
        if let Err(full) = self.sender.try_send(Notification { event, mailbox }) {
            Box::pin(self.sender.send(full.into_inner())).await.ok();
        }
    }

    /// Tells the core of a new HTTP request, or with no `request` of a new MQTT connection.
    pub async fn open(
        self: &Arc<Self>,
        login: Box<LoginAttempt>,
        request: Option<Box<HttpRequest>>,
    ) -> SocketHandle {
        let socket = SocketId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let mailbox = Arc::<Mailbox>::default();
        self.send(SocketEvent::Opened { socket, login, request }, Some(mailbox.clone())).await;
        SocketHandle { socket, events: self.clone(), mailbox }
    }
}

/// A task's handle to one socket that the core knows. Dropping it tells the core that the socket has closed.
pub struct SocketHandle {
    socket: SocketId,
    events: Arc<EventSender>,
    mailbox: Arc<Mailbox>,
}

impl Drop for SocketHandle {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let events = self.events.clone();
            let event = SocketEvent::Closed { socket: self.socket };
            runtime.spawn(async move { events.send(event, None).await });
        }
    }
}

impl SocketHandle {
    /// Waits for the core's response to an HTTP request.
    pub async fn response(&self) -> Result<Reply, Rejection> {
        *self.mailbox.wait_for(|state| state.response.take()).await
    }

    /// Waits for the next bytes to write, or returns `None` once the core has closed the socket.
    ///
    /// Calling it means that the previous bytes have been written. The caller keeps `unreported_bytes`
    /// between calls, which counts the written bytes that the core has not been told of.
    pub async fn next_write(&self, unreported_bytes: &mut usize) -> Option<Bytes> {
        if *unreported_bytes >= SocketEvent::MAX_UNREPORTED_BYTES {
            self.events
                .send(
                    SocketEvent::Written {
                        socket: self.socket,
                        bytes: std::mem::take(unreported_bytes),
                    },
                    None,
                )
                .await;
        }
        let bytes = self
            .mailbox
            .wait_for(|state| {
                if state.bytes.is_empty() && !state.is_closed {
                    return None;
                }
                Some(std::mem::take(&mut state.bytes))
            })
            .await;
        *unreported_bytes += bytes.len();
        (!bytes.is_empty()).then(|| bytes.freeze())
    }

    /// The body of an HTTP response, which is all that the core writes until it closes the socket.
    pub fn into_body(self) -> Body {
        let next_chunk = async |(handle, mut unreported_bytes): (Self, usize)| {
            let bytes = handle.next_write(&mut unreported_bytes).await?;
            Some((Ok::<_, Infallible>(bytes), (handle, unreported_bytes)))
        };
        Body::from_stream(futures_util::stream::unfold((self, 0), next_chunk))
    }

    /// Relays bytes both ways between an MQTT client and the core, until either end closes.
    pub async fn relay(
        &self,
        mut input: impl Stream<Item = BytesMut> + Unpin,
        mut output: impl ByteSink,
    ) {
        let read = async {
            while let Some(bytes) = input.next().await {
                self.mailbox.lock().unhandled_bytes += bytes.len();
                self.events.send(SocketEvent::Received { socket: self.socket, bytes }, None).await;
                let may_read = |state: &mut MailboxState| {
                    let is_held = state.is_paused || state.unhandled_bytes >= MAX_UNHANDLED_BYTES;
                    (!is_held || state.is_closed).then_some(())
                };
                self.mailbox.wait_for(may_read).await;
            }
        };
        // Closing a socket with unread input would discard the last output. So this future never ends, and
        // the socket is read until the client closes too. That also holds if a write fails, since the input
        // may still have a DISCONNECT.
        let write = async {
            let mut unreported_bytes = 0;
            while let Some(bytes) = self.next_write(&mut unreported_bytes).await
                && output.write(bytes).await
            {}
            output.close().await;
            std::future::pending::<()>().await
        };
        let linger = async {
            self.mailbox.wait_for(|state| state.is_closed.then_some(())).await;
            Box::pin(tokio::time::sleep(LINGER_TIME)).await
        };
        tokio::select! {
            biased;
            () = write => {}
            () = read => {}
            () = linger => {}
        }
    }
}

/// The sending side of a socket.
pub trait ByteSink {
    /// Writes and flushes all the bytes. Returns false if the socket has failed.
    async fn write(&mut self, bytes: Bytes) -> bool;

    async fn close(&mut self);
}

impl<T: AsyncWrite> ByteSink for WriteHalf<T> {
    async fn write(&mut self, bytes: Bytes) -> bool {
        self.write_all(&bytes).await.is_ok() && self.flush().await.is_ok()
    }

    async fn close(&mut self) {
        self.shutdown().await.ok();
    }
}

/// Serves MQTT on a TCP or TLS stream until it closes. The task holds no buffer while it waits.
pub async fn serve_mqtt_stream(
    events: Arc<EventSender>,
    stream: impl AsyncRead + AsyncWrite,
    login: Box<LoginAttempt>,
    _permit: OwnedSemaphorePermit,
) {
    let (mut reader, writer) = tokio::io::split(stream);
    let input = futures_util::stream::poll_fn(move |context| {
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut space);
        let result = ready!(Pin::new(&mut reader).poll_read(context, &mut buffer));
        let has_ended = result.is_err() || buffer.filled().is_empty();
        Poll::Ready(if has_ended { None } else { Some(BytesMut::from(buffer.filled())) })
    });
    events.open(login, None).await.relay(input, writer).await;
}
