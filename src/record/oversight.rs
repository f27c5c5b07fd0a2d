//! What a record keeps for its operators, and of what they have done.

use std::{env, fs, sync::LazyLock, time::SystemTime};

use prost::Message;

use crate::store::{
    Holder,
    time::{to_micros, to_time},
};

/// Every write of a record carries them all.
const MOST_INTERVENTIONS: usize = 20;

static HOST: LazyLock<String> = LazyLock::new(|| {
    let name = (fs::read_to_string("/proc/sys/kernel/hostname").ok())
        .or_else(|| env::var("HOSTNAME").or(env::var("COMPUTERNAME")).ok());
    name.unwrap_or_default().trim().chars().take(64).collect()
});

/// A record that is not resumable has none until an operator changes it. The tags are those of its
/// bytes in a head.
#[derive(Clone, PartialEq, Eq, Message)]
pub(super) struct Oversight {
    /// The machine that made the latest claim.
    #[prost(string, tag = "1")]
    pub(super) host: String,
    /// The latest ones, oldest first.
    #[prost(message, repeated, tag = "2")]
    pub(super) interventions: Vec<Intervention>,
    /// Every later attempt is overdue.
    #[prost(bool, tag = "3")]
    pub(super) is_given_up: bool,
    /// A resumer's next try waits for no pause.
    #[prost(bool, tag = "4")]
    pub(super) is_due: bool,
}

/// A change that an operator has made to a record.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Intervention {
    /// Its command's own, by which a second copy of the write knows the first.
    #[prost(fixed64, tag = "1")]
    pub(super) token: u64,
    #[prost(int64, tag = "2")]
    at_micros: i64,
    #[prost(string, tag = "3")]
    command: String,
    #[prost(string, tag = "4")]
    reason: String,
}

impl Oversight {
    pub(super) fn claimed_here(&mut self) {
        self.host.clone_from(&HOST);
        self.is_due = false;
    }

    pub(super) fn note(&mut self, intervention: &Intervention, now: SystemTime) {
        if self.interventions.len() >= MOST_INTERVENTIONS {
            self.interventions.remove(0);
        }
        self.interventions.push(Intervention {
            at_micros: to_micros(now),
            ..intervention.clone()
        });
    }
}

impl Intervention {
    /// The most bytes that a reason may have.
    pub const LONGEST_REASON: usize = 500;

    /// It gets its time when it is noted.
    pub(crate) fn new(command: &str, reason: &str) -> Self {
        Self {
            token: crate::random::token(),
            at_micros: 0,
            command: command.to_owned(),
            reason: reason[..reason.floor_char_boundary(Self::LONGEST_REASON)].to_owned(),
        }
    }

    pub(super) fn owner(&self) -> Holder {
        Holder(self.token)
    }

    /// When it was made, by the store's clock.
    #[must_use]
    pub fn at(&self) -> SystemTime {
        to_time(self.at_micros)
    }

    /// The tool's name for it: `hold`, `resume`, `give-up`, `step set`, `step clear` or `resolve`.
    /// A step's name follows.
    #[must_use]
    pub fn command(&self) -> &str {
        &self.command
    }

    /// What the operator gave as the reason, which may be nothing.
    #[must_use]
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
