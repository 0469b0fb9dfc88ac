//! What the HTTP server's middleware and all its request handlers share.

use std::sync::Arc;

use tidings_protocol::Limits;

use super::origin_guard::OriginGuard;
use super::socket_handle::EventSender;
use super::uploads::Uploads;

pub struct RouterState {
    pub events: Arc<EventSender>,
    pub guard: OriginGuard,
    pub limits: Limits,
    pub uploads: Uploads,
}
