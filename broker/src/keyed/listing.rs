//! Makes one page of a listing of keys or schedules, a bounded number of rows at a time.
//!
//! A page ends just before a name that the reader may see, so that the start of the next page reveals
//! nothing else. Finding that name may take many steps.

use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::keyed::{ReadAccess, ReadQuery, ReadResponse, key_pattern};

use crate::log::{Row, TableId, Tables, literal_prefix};
use crate::message::RoutedRead;

/// One step looks at no more rows than this.
const MAX_ROWS_PER_STEP: usize = 4096;
/// A page ends once its names take this much.
const MAX_PAGE_BYTES: usize = 32 << 10;

/// A page that is being made.
#[derive(Debug)]
pub struct Listing {
    names: Vec<String>,
    bytes: usize,
    /// The key or schedule at which the next step starts, once there has been a step.
    resume_at: Option<String>,
}

/// Whether a reader with `access` may see the schedule that has this row.
pub fn may_see_schedule(access: &ReadAccess, row: Row) -> bool {
    *access == ReadAccess::All || *access == ReadAccess::Owner(row.tag)
}

impl Listing {
    pub fn new() -> Self {
        Self { names: Vec::new(), bytes: 0, resume_at: None }
    }

    /// Looks at the next rows for `read`, and returns its response once the page is complete. A key is
    /// listed until its expiry is committed, or a replica with a slower clock could bring it back.
    pub fn step(&mut self, read: &RoutedRead, tables: &Tables) -> Option<ReadResponse> {
        let resume_at = self.resume_at.take();
        let (bucket, keys, from) = match &read.query {
            ReadQuery::Keys { bucket, pattern, from } => {
                (bucket, pattern, resume_at.as_ref().unwrap_or(from))
            }
            ReadQuery::Schedules { from, .. } => {
                let rows = tables[TableId::Schedules]
                    .starting_at(resume_at.as_ref().unwrap_or(from).as_bytes());
                return self.add_rows(rows, |_, row| may_see_schedule(&read.access, row));
            }
            ReadQuery::Key(_) | ReadQuery::Schedule(_) => unreachable!("the query is a listing"),
        };
        let pattern = match key_pattern(bucket, keys) {
            Ok(pattern) => pattern,
            Err(refusal) => return Some(ReadResponse::Refused(refusal)),
        };
        let prefix = format!("{bucket}/{}", literal_prefix(keys));
        let first = format!("{bucket}/{}", from.as_str().max(literal_prefix(keys)));
        let rows = tables[TableId::Keys]
            .starting_at(first.as_bytes())
            .take_while(|(name, _)| name.starts_with(prefix.as_bytes()))
            .map(|(name, row)| (&name[bucket.len() + 1..], row));
        let mut topic = format!("{BUCKET_PREFIX}{bucket}/");
        let key_start = topic.len();
        self.add_rows(rows, |key, _| {
            topic.replace_range(key_start.., key);
            let may_read = match &read.access {
                ReadAccess::Topics(acl) => acl.allows_topic(&topic),
                access => *access == ReadAccess::All,
            };
            may_read && pattern.matches(&topic)
        })
    }

    /// Adds the names of those of the first `rows` that pass `is_listed`.
    fn add_rows<'a>(
        &mut self,
        rows: impl Iterator<Item = (&'a [u8], Row)>,
        mut is_listed: impl FnMut(&str, Row) -> bool,
    ) -> Option<ReadResponse> {
        let mut next = None;
        for (count, (name, row)) in rows.enumerate() {
            let name = str::from_utf8(name).expect("the name of a key or a schedule is text");
            if count == MAX_ROWS_PER_STEP {
                self.resume_at = Some(name.to_owned());
                return None;
            }
            if !is_listed(name, row) {
                continue;
            }
            if self.bytes >= MAX_PAGE_BYTES {
                next = Some(name.to_owned());
                break;
            }
            self.bytes += name.len();
            self.names.push(name.to_owned());
        }
        Some(ReadResponse::Names { names: std::mem::take(&mut self.names), next })
    }
}
