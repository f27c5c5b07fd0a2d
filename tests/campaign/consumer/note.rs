//! What a consumer prints, as one line of JSON each. The consumer and its tests share this file.

use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note {
    Ready,
    /// The line itself is the side effect of a job that has no database.
    Effect {
        key: u64,
        id: u64,
    },
    Resumed {
        key: u64,
    },
    Acknowledged {
        key: u64,
        result: Option<u64>,
    },
    /// For a redelivery.
    Left {
        key: u64,
        reason: String,
    },
    DeadLettered {
        key: u64,
        reason: String,
    },
}
