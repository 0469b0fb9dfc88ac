//! The format of a backup file, which a running node writes and a restore reads.
//!
//! The file is a series of frames, each a length in four bytes and then a sealed [`BackupFrame`], that
//! is, one encoded with a format tag and a checksum: the header, each lane's state followed by its
//! entries, and the end. A lane's state may be far larger than a response, so it is cut into parts.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::{
    ClusterId, CurrentAuthority, Epoch, Rules, Settings, Timestamp, described, format1,
};

use crate::base::BACKUP_FORMAT;

/// One frame of a backup file.
#[derive(Serialize, Deserialize)]
pub enum BackupFrame {
    /// The header of a backup of version 1, which is only read.
    #[serde(skip_serializing)]
    Format1Header(Box<Format1Header>),
    /// Begins the next lane, with the encoded state that the lane has after all its entries. If
    /// [`StatePart`](Self::StatePart) frames come before this one, it has only the end of that state.
    Lane(Bytes),
    /// Encoded log entries of the present lane, in order.
    Entries(Vec<Bytes>),
    /// Ends the file, with the number of entries and `StatePart` frames in it, so that a missing frame is noticed.
    End(u64),
    /// The feature level that the backup needs, and a [`BackupHeader`] in the self-describing encoding.
    Header(u8, Bytes),
    /// The next bytes of the next lane's encoded state.
    StatePart(Bytes),
}

/// What a backup holds besides the lanes.
#[derive(Debug, Serialize, Deserialize)]
pub struct BackupHeader {
    pub cluster: ClusterId,
    pub lanes: u8,
    pub epochs: Vec<Epoch>,
    /// The backup has every sample that is stamped at this time or before.
    pub intact_through: Timestamp,
    /// The backup has no sample that is stamped later than this.
    pub latest: Timestamp,
    pub rules: Rules,
    pub settings: Settings,
    pub authority: AuthorityKind,
}

/// Where the authority of the cluster came from. A backup holds none of its keys.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum AuthorityKind {
    /// Tidings made the root, or the cluster was from format 1.
    Own,
    /// The operator's root certified the issuing key.
    Operators,
    /// The operator gave each node its certificate.
    External,
}

impl AuthorityKind {
    pub fn of(authority: &CurrentAuthority) -> Self {
        match authority {
            CurrentAuthority::Issuing(issuing) if issuing.is_operators => Self::Operators,
            CurrentAuthority::Issuing(_) | CurrentAuthority::Format1 => Self::Own,
            CurrentAuthority::External => Self::External,
        }
    }
}

/// The fields of [`BackupHeader`] up to `settings`, as version 1 stored them.
#[derive(Deserialize)]
pub struct Format1Header(ClusterId, u8, Vec<Epoch>, Timestamp, Timestamp, Rules, format1::Settings);

impl From<Format1Header> for BackupHeader {
    fn from(
        Format1Header(cluster, lanes, epochs, intact_through, latest, rules, settings): Format1Header,
    ) -> Self {
        let settings = settings.into();
        Self {
            cluster,
            lanes,
            epochs,
            intact_through,
            latest,
            rules,
            settings,
            authority: AuthorityKind::Own,
        }
    }
}

impl BackupFrame {
    /// The first frame of a backup of a cluster at `feature_level`.
    pub fn header(feature_level: u8, header: &BackupHeader) -> Self {
        Self::Header(feature_level, described::encode(header).into())
    }

    /// Appends the frame's length and its sealed bytes.
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let sealed = BACKUP_FORMAT.seal(self);
        bytes.extend((sealed.len() as u32).to_le_bytes());
        bytes.extend(sealed);
    }
}
