//! The arguments that say which keys a `kv` command is about.

use tidings_client::Error;
use tidings_protocol::keyed::{key_pattern, key_topic};

use crate::failure::Outcome;

#[derive(clap::Args)]
pub struct OneKey {
    /// The bucket's name
    pub bucket: String,
    /// The key. A / separates levels, which patterns can match
    #[arg(allow_negative_numbers = true)]
    pub key: String,
}

impl OneKey {
    /// Refuses a bucket or a key that no cluster takes.
    pub fn check(&self) -> Outcome {
        key_topic(&self.bucket, &self.key).map_err(Error::from)?;
        Ok(())
    }

    /// The words for a key that does not exist.
    pub fn absence(&self) -> String {
        format!("there is no key {:?} in the bucket {:?}", self.key, self.bucket)
    }
}

#[derive(clap::Args)]
pub struct MatchingKeys {
    /// The bucket's name
    pub bucket: String,
    /// Which keys, where + stands for one level and a last # for any number
    #[arg(default_value = "#")]
    pub pattern: String,
}

impl MatchingKeys {
    /// Refuses a bucket or a pattern that no cluster takes.
    pub fn check(&self) -> Outcome {
        key_pattern(&self.bucket, &self.pattern).map_err(Error::from)?;
        Ok(())
    }
}
