//! The settings that all copies of a stage with partitions must share.
//!
//! They are saved as a header before the engine's state in every partition, from the moment that its
//! group is made. So a partition with no header has been reset, and a copy with other settings is
//! refused before it has read anything. A stage without partitions saves no header.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_client::Error;

use crate::plan::Plan;
use crate::policies::TimeWindow;

/// What a header begins with. One line of JSON follows, and then any state of the engine.
const MARK: &[u8] = b"tidings-partition ";

/// It is saved, so the names of its fields must not change.
#[derive(Serialize, Deserialize)]
struct Header {
    layout: Layout,
    /// Whether the partition has yet to take its first step.
    is_unused: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Layout {
    partitions: u32,
    key: Option<String>,
    join: bool,
    window: Option<usize>,
    time_window: Option<TimeWindow>,
    time_field: Option<String>,
}

impl Layout {
    fn of(plan: &Plan) -> Self {
        Self {
            partitions: plan.partitions,
            key: plan.key.clone(),
            join: plan.join,
            window: plan.window,
            time_window: plan.time_window,
            time_field: plan.time_field.clone(),
        }
    }

    /// The settings as flags of `tidings run`.
    fn flags(&self) -> String {
        let show = |span: Duration| match span.subsec_nanos() {
            0 => format!("{}s", span.as_secs()),
            _ => format!("{}ms", span.as_secs_f64() * 1e3),
        };
        let time_window = self.time_window.map(|window| match window {
            TimeWindow::Tumble(size) => format!("--tumble {}", show(size)),
            TimeWindow::Slide { size, step } => format!("--slide {}/{}", show(size), show(step)),
            TimeWindow::Session(gap) => format!("--session {}", show(gap)),
        });
        let flags = [
            self.key.as_ref().map(|key| format!("--key {key}")),
            Some(format!("--partitions {}", self.partitions)),
            self.join.then(|| "--join".into()),
            self.window.map(|length| format!("--window {length}")),
            time_window,
            self.time_field.as_ref().map(|field| format!("--time {field}")),
        ];
        Vec::from_iter(flags.into_iter().flatten()).join(" ")
    }
}

/// What a partition's last step has saved.
pub struct Saved {
    /// The engine's state, if it has saved any.
    pub engine: Option<Vec<u8>>,
    /// Whether the partition's group has been made, and nothing more.
    pub is_unused: bool,
}

/// Reads a partition's saved state, and refuses one that was made with other settings.
pub fn decode(state: Option<Vec<u8>>, plan: &Plan) -> Result<Saved, Error> {
    let Some(rest) = state.as_deref().and_then(|state| state.strip_prefix(MARK)) else {
        return match state {
            _ if plan.partitions == 1 => Ok(Saved { engine: state, is_unused: false }),
            Some(_) => Err(other_settings(plan, "no partitions")),
            None => Err(Error::Fenced(format!(
                "partition {} has no saved state; if a reset or a deletion was interrupted, repeat it with `tidings stages reset {}`",
                plan.partition, plan.name
            ))),
        };
    };
    let mut parts = rest.splitn(2, |&byte| byte == b'\n');
    let Some(Ok(Header { layout, is_unused })) = parts.next().map(serde_json::from_slice) else {
        return Err(Error::Failed("the stage's saved state is of another release".into()));
    };
    if layout != Layout::of(plan) {
        return Err(other_settings(plan, &layout.flags()));
    }
    let engine = parts.next().filter(|state| !state.is_empty()).map(Vec::from);
    Ok(Saved { engine, is_unused })
}

/// What a step saves for the engine's state, which is empty if the engine has none.
pub fn encode(engine: Vec<u8>, plan: &Plan) -> Vec<u8> {
    if plan.partitions == 1 { engine } else { with_header(&engine, false, plan) }
}

/// What a partition saves when its group is made.
pub fn encode_unused(plan: &Plan) -> Vec<u8> {
    with_header(&[], true, plan)
}

fn with_header(engine: &[u8], is_unused: bool, plan: &Plan) -> Vec<u8> {
    let header = Header { layout: Layout::of(plan), is_unused };
    [MARK, &serde_json::to_vec(&header).expect("its keys are text"), b"\n", engine].concat()
}

/// The refusal of a copy whose settings are not those that the stage `has`.
pub fn other_settings(plan: &Plan, has: &str) -> Error {
    let name = &plan.name;
    Error::Refused(format!(
        "the stage {name:?} has {has}, and this copy has {}; give the same, or stop its copies and clear its state with `tidings stages reset {name}`",
        Layout::of(plan).flags()
    ))
}
