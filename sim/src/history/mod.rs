//! What the clients did and saw, which is all that the checkers are given.
//!
//! Simulated and live runs record a [`RunRecord`] alike. Records are only ever appended, and refer to
//! each other by index. Times count from the scenario's time zero, unless a type says otherwise.
//!
//! Time zero is when publishing begins. A live run is one on real processes rather than in the simulator.

mod actions;
mod devices;
mod keyed;
mod publishers;
mod recorder;
mod stages;
mod subscriptions;

pub use self::actions::ActionLog;
pub use self::devices::{DeviceLog, MqttConnection, MqttPayload, ReceivedMessage, SentMessage};
pub use self::keyed::{
    Caller, Content, Firing, KeyedOutcome, KeyedRecord, KeyedRequest, Operation, ReaderLog,
    ReaderStart, ScheduleRequest, Sighting, Step, StepKind, WriteRequest,
};
pub use self::publishers::{PublishOutcome, PublishedSample, PublisherLog};
pub use self::recorder::RunRecord;
pub use self::stages::{CopyStatus, LoadedKeys, StageInput, StageKeys, StageOutput, StageRecord};
pub use self::subscriptions::{
    Acknowledgement, DeadLetter, DeadlineEvent, Delivery, Granted, Incarnation, Purpose,
    RefusedAttempt, SubscriptionLog,
};
