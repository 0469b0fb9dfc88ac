//! Reads the bodies of requests, within a bound on the memory that they take together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use tidings_protocol::Limits;
use tokio::sync::{Semaphore, SemaphorePermit};

const BODY_TIME: Duration = Duration::from_secs(60);
/// A body of this size waits for no other, so slow uploads cannot hold up ordinary ones.
const SMALL_BYTES: usize = 64 << 10;
/// Larger ones wait while those being read could come to this many payloads of the most size.
const LARGEST_AT_ONCE: usize = 8;

/// A payload with the room that it holds, or what to answer.
type Read<'a> = Result<(Bytes, Option<SemaphorePermit<'a>>), (StatusCode, String)>;

pub struct Bodies {
    limits: Limits,
    room: Semaphore,
}

impl Bodies {
    pub fn new(limits: &Limits) -> Self {
        Self { limits: *limits, room: Semaphore::new(LARGEST_AT_ONCE * limits.payload_bytes) }
    }

    pub async fn read(&self, body: Body) -> Read<'_> {
        let problem =
            "the payload did not arrive in time, or waited too long behind other large ones";
        let read = tokio::time::timeout(BODY_TIME, self.gather(body)).await;
        read.map_err(|_| (StatusCode::REQUEST_TIMEOUT, problem.to_owned()))?
    }

    async fn gather(&self, body: Body) -> Read<'_> {
        let check = |bytes| {
            let checked = self.limits.check_payload(bytes);
            checked.map_err(|limit| (StatusCode::PAYLOAD_TOO_LARGE, limit.to_string()))
        };
        let broken = |error| (StatusCode::BAD_REQUEST, format!("the body is broken: {error}"));
        let most =
            body.size_hint().exact().map_or(self.limits.payload_bytes, |bytes| bytes as usize);
        check(most)?;
        let (mut chunks, mut payload, mut room) = (body.into_data_stream(), BytesMut::new(), None);
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            check(payload.len() + chunk.len())?;
            if room.is_none() && payload.len() + chunk.len() > SMALL_BYTES {
                room = Some(self.room.acquire_many(most as u32).await.expect("it is never closed"));
            }
            payload.extend_from_slice(&chunk);
        }
        Ok((payload.freeze(), room))
    }
}
