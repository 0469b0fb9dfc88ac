//! Listing, reading and cancelling pending schedules. [`Publish`](crate::Publish) makes them.

use tidings_client_core::unexpected_response;
use tidings_protocol::keyed::{
    Action, ReadQuery, ReadResponse, ScheduleInfo, Write, check_schedule_name,
};

use super::listing::Listing;
use super::read::PendingRead;
use crate::publish::{DEFAULT_TIMEOUT, queue_write};
use crate::{Client, Error, LaneId, Priority, Timestamp};

/// A sample that waits to be published, once or repeatedly.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// The name by which the schedule is replaced or cancelled.
    pub name: String,
    /// The topic that the schedule publishes on.
    pub topic: String,
    /// When the schedule next fires, in cluster time.
    pub due: Timestamp,
    /// The cron line of a schedule that repeats.
    pub cron: Option<String>,
    /// The time zone of the cron line.
    pub time_zone: Option<String>,
    /// The user who made the schedule.
    pub user: String,
    /// The priority of the schedule's sample.
    pub priority: Priority,
    /// The size of that sample's payload.
    pub payload_bytes: u64,
}

impl Schedule {
    fn from_response(response: ReadResponse) -> Result<Option<Self>, Error> {
        let ReadResponse::Schedule(info) = response else { return Err(unexpected_response()) };
        Ok(info.map(|info| {
            let ScheduleInfo { name, topic, priority, payload_bytes, due, cron, user } = *info;
            let (cron, time_zone) = cron.map(|cron| (cron.line, cron.time_zone)).unzip();
            Self { name, topic, due, cron, time_zone, user, priority, payload_bytes }
        }))
    }
}

/// The schedules that [`Client::schedules`] lists. They are fetched a few at a time.
#[derive(Debug)]
pub struct Schedules {
    listing: Listing,
}

impl Schedules {
    /// Waits up to 30 s for the next schedule. `None` at the end, and after an error. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Schedule, Error>> {
        let query_of = |name: &str| ReadQuery::Schedule(name.to_owned());
        let schedule_of = |_, response| Schedule::from_response(response);
        self.listing.next_value(query_of, schedule_of).await.transpose()
    }
}

impl Client {
    /// Lists the user's pending schedules in the order of their names. A monitor or an administrator gets
    /// those of all users.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let mut schedules = client.schedules().await?;
    /// while let Some(schedule) = schedules.next().await.transpose()? {
    ///     println!("{} is due at {}", schedule.name, schedule.due);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn schedules(&self) -> Result<Schedules, Error> {
        let of_lane = |lane| ReadQuery::Schedules { lane: LaneId(lane), from: String::new() };
        let queries = Vec::from_iter((0..self.lanes()).map(of_lane));
        Ok(Schedules { listing: Listing::open(self.handle(), queries).await? })
    }

    /// The pending schedule of this name, if [`schedules`](Self::schedules) would list one. The call waits
    /// up to 30 s.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let is_pending = client.schedule("cart-42").await?.is_some();
    /// # Ok(()) }
    /// ```
    pub async fn schedule(&self, name: impl Into<String>) -> Result<Option<Schedule>, Error> {
        let name = name.into();
        check_schedule_name(&name)?;
        let read = PendingRead::start(self.handle(), ReadQuery::Schedule(name));
        Schedule::from_response(read.response(DEFAULT_TIMEOUT).await?)
    }

    /// Cancels a schedule. Returns true if that was in time, so that the schedule will not fire again.
    /// Returns false if none of that name is pending: it has fired, was cancelled, or never existed.
    ///
    /// Only an administrator may cancel another user's schedule. The call waits up to 30 s.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// if !client.cancel_schedule("cart-42").await? {
    ///     println!("the reminder has gone out");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn cancel_schedule(&self, name: impl Into<String>) -> Result<bool, Error> {
        let principal = self.handle().with_core(|core| core.grant().principal()).into();
        let actions = vec![Action::Cancel { name: name.into(), principal }];
        let write = Write { actions, ..Write::default() };
        let receipt = queue_write(self.handle(), &write, DEFAULT_TIMEOUT).await?;
        Ok(receipt.await?.is_some())
    }
}
