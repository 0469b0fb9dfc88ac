//! What stops a stage, because no restart of its program could mend it.

use tidings_client::Error;

use crate::outcome::Outcome;
use crate::plan::Plan;
use crate::program::line_protocol::describe_extra_line;

/// Why the stage must stop, once all that can be stored has been.
pub struct Stop {
    pub error: Error,
    /// The outputs that answer no input, which are stored last.
    pub extra: std::vec::IntoIter<Outcome>,
    /// True once there has been nothing more to put in a step.
    pub is_drained: bool,
}

impl Stop {
    pub fn new(error: Error) -> Self {
        Self { error, extra: Vec::new().into_iter(), is_drained: false }
    }

    pub fn too_few_lines() -> Self {
        Self::new(Error::Failed(
            "the stage stops, because the program read inputs and wrote no line for some of them. It should write one line for each that it reads, and an empty one for no output".into(),
        ))
    }

    /// The stop for a program whose first line too many is `stray`. There are `extra` outputs, perhaps
    /// none, if its answers have been stored with the wrong inputs.
    pub fn too_many_lines(stray: &[u8], extra: Option<Vec<Outcome>>) -> Self {
        let mut problem =
            format!("the stage stops, because the program {}", describe_extra_line(stray));
        if extra.is_some() {
            problem += ". From the stray line on, each output has the attributes and QoS of a later input than its own, so make those outputs again";
        }
        Self { extra: extra.unwrap_or_default().into_iter(), ..Self::new(Error::Failed(problem)) }
    }

    /// The stop for a state that is too large. Every later checkpoint would be as large, so nothing is
    /// gained by starting the program again.
    pub fn checkpoint_too_large(plan: &Plan) -> Self {
        Self::new(Error::Refused(format!(
            "the program's state is over {} bytes, which is the most that a checkpoint may have: keep less state, or raise the setting limits.payload-bytes to four times its size",
            plan.max_state_bytes()
        )))
    }
}
