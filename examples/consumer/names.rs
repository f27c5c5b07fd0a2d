//! What the producer, the consumers and the reader of dead letters agree on.

pub(crate) const STREAM: &str = "orders";
pub(crate) const GROUP: &str = "shipping";
pub(crate) const DEAD_LETTERS: &str = "orders:dead";

// An entry's fields. Only a dead letter has a reason.
pub(crate) const EVENT_ID: &str = "event_id";
pub(crate) const PAYLOAD: &str = "payload";
pub(crate) const REASON: &str = "reason";
