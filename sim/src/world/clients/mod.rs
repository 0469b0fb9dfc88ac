//! The simulated client programs. Each records what it does and sees in the run's history.
//!
//! A `native` client runs the production client core with a `publisher`, a `subscriber`, a `keyed` program, a
//! part in a `keyed_stage` or the `operator` on top. The `mqtt` and `http` clients speak to a node's gateway.

mod acknowledgements;
mod actions;
mod http;
mod keyed;
mod keyed_stage;
mod mqtt;
mod mqtt3;
mod native;
mod operator;
mod publisher;
mod stage;
mod subscriber;

pub use self::http::HttpClient;
pub use self::keyed::KeyedProgram;
pub use self::keyed_stage::StageProgram;
pub use self::mqtt::MqttClient;
pub use self::native::NativeClient;
pub use self::operator::{Operator, credential_of, operator_settings};
