//! The state that a stateful stage saves with each step, from which the next copy goes on.
//!
//! It is saved as JSON, so the names of its fields must not change.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidings_client::Error;

use super::rows::Rows;
use crate::keyed::SavedTime;
use crate::plan::Plan;
use crate::policies::TimeWindow;
use crate::samples::Input;

const FORMAT: u8 = 1;

/// The contents of a stage's join and window (`rows`) as of the last input that was put in a step,
/// and its program's last checkpoint. A keyed stage has those in its keys, and saves only `keyed`.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedState {
    format: u8,
    rows: Rows,
    /// The checkpoint is in a list, so that a state of `null` differs from having none.
    program: Option<[Box<RawValue>; 1]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keyed: Option<Keyed>,
    /// Whether inputs are stored as keys, which a copy that loads no keys would lose.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    holds_inputs: bool,
}

#[derive(Serialize, Deserialize)]
struct Keyed {
    settings: Settings,
    time: SavedTime,
}

/// The settings that give a stage's keys their meaning.
#[derive(PartialEq, Serialize, Deserialize)]
struct Settings {
    key: Option<String>,
    partitions: u32,
    time_window: Option<TimeWindow>,
    time_field: Option<String>,
    join: bool,
    window: Option<usize>,
    has_key_state: bool,
}

impl Settings {
    /// `None` for a stage with no key and no windows in time.
    fn of(plan: &Plan) -> Option<Self> {
        plan.is_keyed().then(|| Self {
            key: plan.key.clone(),
            partitions: plan.partitions,
            time_window: plan.time_window,
            time_field: plan.time_field.clone(),
            join: plan.join,
            window: plan.window,
            has_key_state: plan.has_key_state(),
        })
    }

    /// The settings as flags of `tidings run`.
    fn describe(settings: Option<&Self>) -> String {
        let Some(settings) = settings else { return "no key and no window in time".into() };
        let flags = [
            settings.key.as_ref().map(|field| format!("--key {field}")),
            (settings.partitions > 1).then(|| format!("--partitions {}", settings.partitions)),
            settings.time_window.map(|window| match window {
                TimeWindow::Tumble(size) => format!("--tumble {size:?}"),
                TimeWindow::Slide { size, step } => format!("--slide {size:?}/{step:?}"),
                TimeWindow::Session(gap) => format!("--session {gap:?}"),
            }),
            settings.time_field.as_ref().map(|field| format!("--time {field}")),
            settings.join.then(|| "--join".into()),
            settings.window.map(|length| format!("--window {length}")),
            settings.has_key_state.then(|| "--protocol json".into()),
        ];
        Vec::from_iter(flags.into_iter().flatten()).join(" ")
    }
}

impl SavedState {
    /// Reads what a step saved. With no bytes, or for a stage without state, the state is empty. It
    /// fails if the state was saved under settings that `plan` cannot go on from.
    pub fn decode(bytes: Option<Vec<u8>>, plan: &Plan) -> Result<Self, Error> {
        let decoded = bytes.map(|bytes| {
            serde_json::from_slice(&bytes).ok().filter(|state: &Self| state.format == FORMAT)
        });
        if let Some(Some(state)) = &decoded {
            state.check_settings(plan)?;
        }
        let mut state = match decoded.filter(|_| plan.is_stateful()) {
            Some(Some(state)) => state,
            Some(None) => {
                return Err(Error::Failed(
                    "the stage's saved state is of another release, or was not made by `tidings run`"
                        .into(),
                ));
            }
            None => Self { format: FORMAT, ..Self::default() },
        };
        if !plan.has_checkpoints() {
            state.program = None;
        }
        if state.keyed.is_none() {
            let time = SavedTime::default();
            state.keyed = Settings::of(plan).map(|settings| Keyed { settings, time });
        }
        Ok(state)
    }

    fn check_settings(&self, plan: &Plan) -> Result<(), Error> {
        let (saved, wanted) =
            (self.keyed.as_ref().map(|keyed| &keyed.settings), Settings::of(plan));
        let is_empty = saved.is_none() && self.program.is_none() && self.rows.is_empty();
        let problem = if saved != wanted.as_ref() && !is_empty {
            let [saved, wanted] = [saved, wanted.as_ref()].map(Settings::describe);
            format!("the stage's state was saved with {saved}, and this copy has {wanted}")
        } else if self.holds_inputs && !plan.has_keyed_state() {
            "the stage still holds inputs in its queue, which this copy would lose".into()
        } else {
            return Ok(());
        };
        Err(Error::Refused(format!(
            "{problem}. Run it as before, or clear its state with `tidings stages reset {}`",
            plan.name
        )))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("its keys are text")
    }

    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    /// Adds an input that is being put in a step to any join or window.
    pub fn add_input(&mut self, input: &Input, plan: &Plan) {
        if plan.has_rows() {
            // The row, or the error, was already dealt with when the input arrived.
            self.rows.add(input, plan).ok();
        }
    }

    /// The program's last checkpoint, if it has made one.
    pub fn checkpoint(&self) -> Option<&RawValue> {
        self.program.as_ref().map(|[state]| &**state)
    }

    pub fn set_checkpoint(&mut self, state: Box<RawValue>) {
        self.program = Some([state]);
    }

    /// How far a keyed stage has come in time. `None` for any other.
    pub fn time(&self) -> Option<&SavedTime> {
        self.keyed.as_ref().map(|keyed| &keyed.time)
    }

    pub fn set_time(&mut self, time: &SavedTime) {
        if let Some(keyed) = &mut self.keyed {
            keyed.time.clone_from(time);
        }
    }

    pub fn set_holds_inputs(&mut self, holds_inputs: bool) {
        self.holds_inputs = holds_inputs;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Log;

    #[test]
    fn a_stage_with_no_key_saves_what_it_always_has_and_a_keyed_one_refuses_that() {
        let mut plan =
            Plan { window: Some(2), ..Plan::new("s", vec!["cat".into()], Log::new(|_| {})) };
        let mut state = SavedState::decode(None, &plan).unwrap();
        state.add_input(&Input::new("in", "7"), &plan);
        let saved = state.encode();
        assert_eq!(saved, br#"{"format":1,"rows":{"latest":{},"window":[7]},"program":null}"#);
        plan.key = Some("k".into());
        let refusal = SavedState::decode(Some(saved), &plan).err().unwrap().to_string();
        assert!(refusal.contains("this copy has --key k --window 2"), "{refusal}");
    }
}
