//! Room that is held back on the device, so that a node whose disk something else has filled can
//! still finish its writes, refuse further samples, and serve readers.

use std::io;

use crate::{Change, Disk, apply_all};

pub(crate) const RESERVE_FILE: &str = "reserve";

/// Gives up the reserve if it `is_needed` or nothing else is free, and makes it again once there is
/// plenty. Returns the bytes that are free.
pub fn tend_reserve(disk: &mut dyn Disk, least_free: u64, is_needed: bool) -> io::Result<u64> {
    let (file, bytes, free) = (RESERVE_FILE.to_owned(), least_free / 8, disk.free_bytes()?);
    let is_whole = disk.read(&file, bytes.saturating_sub(1), 1).is_ok_and(|last| !last.is_empty());
    if is_needed || free < bytes {
        apply_all(disk, vec![Change::Remove { file }])?;
    } else if !is_whole && bytes > 0 && free > least_free + bytes {
        let fill = Change::Write { file: file.clone(), offset: 0, bytes: vec![1; bytes as usize] };
        apply_all(disk, vec![Change::Create { file }, fill])?;
    }
    disk.free_bytes()
}
