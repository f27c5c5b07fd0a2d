//! What is printed about a record. A row holds no response, so that a long listing stays small.

use std::{fmt, iter, time::SystemTime};

use serde::{Serialize, Serializer};
use tower_idempotency::{
    ErrorCode,
    store::{Entry, KeyState, Seen, StorageKey, Waiting},
};

use crate::{output, steps::Steps, stored::Stored, time::Time};

/// A row's own state is never one of the two kinds of `Abandoned`.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Running,
    Abandoned,
    Suspended,
    Held,
    Completed,
    Unreadable,
}

impl State {
    /// The state that the store knows the record by, if it has one.
    pub(crate) fn in_store(self) -> Option<KeyState> {
        match self {
            Self::Running => Some(KeyState::Running),
            Self::Abandoned | Self::Suspended | Self::Held => Some(KeyState::Abandoned),
            Self::Completed => Some(KeyState::Completed),
            Self::Unreadable => None,
        }
    }

    pub(crate) fn as_waiting(self) -> Option<Waiting> {
        match self {
            Self::Suspended => Some(Waiting::Suspended),
            Self::Held => Some(Waiting::Held),
            _ => None,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "running",
            Self::Abandoned => "abandoned",
            Self::Suspended => "suspended",
            Self::Held => "held",
            Self::Completed => "completed",
            Self::Unreadable => "unreadable",
        })
    }
}

#[derive(Serialize)]
pub(crate) struct Row {
    #[serde(serialize_with = "as_text")]
    pub(crate) id: StorageKey,
    pub(crate) state: State,
    /// Absent when the store cannot read the record at all.
    #[serde(flatten)]
    details: Option<Details>,
}

#[derive(Serialize)]
struct Details {
    namespace: String,
    scope: &'static str,
    caller: String,
    key: String,
    attempt: u32,
    claimed_at: Time,
    expires_at: Time,
    /// The handler's status, once it has answered.
    status: Option<u16>,
    /// The code that retries get in place of the handler's response.
    error: Option<&'static str>,
    downstream_key: Option<String>,
    method: Option<String>,
    route: Option<String>,
    #[serde(flatten)]
    steps: Steps,
    waiting: Option<State>,
    /// Of the key that the record is encrypted with.
    #[serde(skip_serializing_if = "Option::is_none")]
    key_id: Option<String>,
    /// Whether the tool lacks that key.
    #[serde(skip)]
    is_locked: bool,
    #[serde(skip)]
    seen: Seen,
}

/// Scripts count on these positions, so a new column goes at the end.
pub(crate) const HEADINGS: [&str; 14] = [
    "STATE",
    "NAMESPACE",
    "SCOPE",
    "KEY",
    "ATTEMPT",
    "RESULT",
    "CLAIMED",
    "EXPIRES",
    "ID",
    "DOWNSTREAM",
    "METHOD",
    "ROUTE",
    "STEPS",
    "WAITING",
];

impl Row {
    pub(crate) fn new(entry: &Entry) -> Self {
        Self::with_step_results(entry, false)
    }

    pub(crate) fn with_step_results(entry: &Entry, with_results: bool) -> Self {
        let response = Stored::of(entry);
        let is_locked = entry.lacks_key();
        let state = match (entry.record.state(), &response) {
            (KeyState::Running, _) => State::Running,
            (KeyState::Abandoned, _) => State::Abandoned,
            (KeyState::Completed, _) if response.is_ok() || is_locked => State::Completed,
            _ => State::Unreadable,
        };
        let stored = response.ok().flatten();
        let mut target = entry.route.iter().flat_map(|text| text.splitn(2, ' '));
        let details = Details {
            namespace: entry.key.namespace().to_owned(),
            scope: entry.key.caller().kind(),
            caller: entry.key.caller().value().to_owned(),
            key: entry.key.key().to_owned(),
            attempt: entry.record.attempt(),
            claimed_at: Time(entry.claimed_at),
            expires_at: Time(entry.expires_at),
            status: stored.as_ref().and_then(Stored::status),
            error: stored.and_then(|it| it.error()).map(|code| code.as_str()),
            downstream_key: Some(entry.downstream_key()).filter(|key| !key.is_empty()),
            method: target.next().map(String::from),
            route: target.next().map(String::from),
            steps: Steps::new(entry, with_results),
            waiting: entry.record.waiting().map(|waiting| match waiting {
                Waiting::Held => State::Held,
                _ => State::Suspended,
            }),
            key_id: entry.key_id().map(|id| id.to_string()),
            is_locked,
            seen: entry.seen(),
        };
        Self {
            id: entry.key.storage_key(),
            state,
            details: Some(details),
        }
    }

    pub(crate) fn unreadable(id: StorageKey) -> Self {
        Self {
            id,
            state: State::Unreadable,
            details: None,
        }
    }

    /// When the key was claimed and how often, which tells one use of a key from the next.
    pub(crate) fn claim(&self) -> Option<(SystemTime, u32)> {
        (self.details.as_ref()).map(|details| (details.claimed_at.0, details.attempt))
    }

    pub(crate) fn seen(&self) -> Option<Seen> {
        Some(self.details.as_ref()?.seen)
    }

    pub(crate) fn waiting(&self) -> Option<State> {
        self.details.as_ref()?.waiting
    }

    pub(crate) fn steps(&self) -> Option<&Steps> {
        self.details.as_ref().map(|details| &details.steps)
    }

    pub(crate) fn key_id(&self) -> Option<&str> {
        self.details.as_ref()?.key_id.as_deref()
    }

    pub(crate) fn missing_key(&self) -> Option<&str> {
        self.details.as_ref()?.missing_key()
    }

    pub(crate) fn is_erased(&self) -> bool {
        let error = self.details.as_ref().and_then(|details| details.error);
        error == Some(ErrorCode::ResponseErased.as_str())
    }

    /// Its state, and its result if it has one, for a message.
    pub(crate) fn describe(&self) -> String {
        match self.details.as_ref().map(Details::result) {
            Some(result) if !result.is_empty() => format!("{} ({result})", self.state),
            _ => self.state.to_string(),
        }
    }

    /// One cell for each of the [`HEADINGS`].
    pub(crate) fn cells(&self) -> [String; HEADINGS.len()] {
        let cell = |text: fn(&Details) -> String| {
            let text = self.details.as_ref().map(text);
            text.filter(|text| !text.is_empty()).unwrap_or("-".into())
        };
        [
            self.state.to_string(),
            cell(|details| details.namespace.clone()),
            cell(|details| match details.scope {
                "global" | "job" => details.scope.into(),
                scope => format!("{scope}:{}", details.caller),
            }),
            cell(|details| details.key.clone()),
            cell(|details| details.attempt.to_string()),
            cell(Details::result),
            cell(|details| details.claimed_at.to_string()),
            cell(|details| details.expires_at.to_string()),
            self.id.to_string(),
            cell(|details| details.downstream_key.clone().unwrap_or_default()),
            cell(|details| details.method.clone().unwrap_or_default()),
            cell(|details| details.route.clone().unwrap_or_default()),
            cell(|details| details.steps.cell()),
            cell(|details| details.waiting.map(|it| it.to_string()).unwrap_or_default()),
        ]
    }
}

impl Details {
    fn missing_key(&self) -> Option<&str> {
        self.key_id.as_deref().filter(|_| self.is_locked)
    }

    fn result(&self) -> String {
        if let Some(id) = self.missing_key() {
            return format!("needs-key:{id}");
        }
        match (self.status, self.error) {
            (Some(status), Some(error)) => format!("{status},{error}"),
            (Some(status), None) => status.to_string(),
            (None, error) => error.unwrap_or_default().into(),
        }
    }
}

/// The rows under their headings, or nothing if there are none.
pub(crate) fn table(rows: &[Row]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    output::columns(iter::once(HEADINGS.map(String::from)).chain(rows.iter().map(Row::cells)))
}

fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
