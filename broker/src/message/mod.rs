//! The messages that brokers send each other. They are plain data in postcard, so the order of
//! fields and variants is part of the peer protocol.

mod advertisement;
mod broker_message;
mod feed;
mod relay;
mod request;

pub use self::advertisement::{AdvertisementMessage, ListenerQuery, QueryId};
pub use self::broker_message::BrokerMessage;
pub use self::feed::{
    FEED_WINDOW_BYTES, FeedItem, FeedMessage, FeedRequest, InterestVersions, Scan,
};
pub use self::relay::{InterestItem, InterestUpdate, RelayMessage};
pub use self::request::{
    ReadReply, RoutedClaim, RoutedPublish, RoutedRead, RoutedSessionRequest, outcome_of,
};
