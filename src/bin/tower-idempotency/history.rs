//! What `show` tells of who has worked on a record.

use serde::Serialize;
use tower_idempotency::store::Entry;

use crate::time::Time;

#[derive(Serialize)]
pub(crate) struct History {
    /// What `--seen` takes.
    seen: String,
    host: Option<String>,
    resumer_tries: u32,
    given_up: bool,
    failed: bool,
    /// Absent unless the record is resumable.
    #[serde(skip_serializing_if = "Option::is_none")]
    other_steps: Option<OtherSteps>,
    changes: Vec<Change>,
}

/// What is known of the steps that a record does not have.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OtherSteps {
    NeverBegan,
    MayHaveBegun,
}

#[derive(Serialize)]
struct Change {
    at: Time,
    command: String,
    reason: String,
}

impl OtherSteps {
    pub(crate) fn of(entry: &Entry) -> Self {
        match entry.record.lacks_starts() || entry.record.has_failed() {
            true => Self::MayHaveBegun,
            false => Self::NeverBegan,
        }
    }

    pub(crate) fn text(self) -> &'static str {
        match self {
            Self::NeverBegan => "never began, or did nothing",
            Self::MayHaveBegun => "may have begun, and left no entry",
        }
    }
}

impl History {
    pub(crate) fn new(entry: &Entry) -> Self {
        let record = &entry.record;
        let changes = record.interventions().iter().map(|it| Change {
            at: Time(it.at()),
            command: it.command().to_owned(),
            reason: it.reason().to_owned(),
        });
        Self {
            seen: entry.seen().to_string(),
            host: record.host().map(String::from),
            resumer_tries: record.resumer_tries(),
            given_up: record.is_given_up(),
            failed: record.has_failed(),
            other_steps: entry.steps.as_ref().map(|_| OtherSteps::of(entry)),
            changes: changes.collect(),
        }
    }

    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let failure =
            "a transaction may have committed without its step, and `resume` would repeat it";
        let facts = [
            ("OTHERS", self.other_steps.map(|it| it.text().into())),
            ("HOST", self.host.clone()),
            (
                "TRIES",
                (self.resumer_tries > 0).then(|| format!("{} by resumers", self.resumer_tries)),
            ),
            ("GIVEN-UP", self.given_up.then(|| "yes".into())),
            ("FAILED", self.failed.then(|| failure.into())),
        ];
        let mut lines =
            Vec::from_iter(facts.into_iter().filter_map(|(name, it)| Some((name, it?))));
        for change in &self.changes {
            lines.push(("CHANGE", format!("{}  {}", change.at, change.command)));
            if !change.reason.is_empty() {
                lines.push(("REASON", change.reason.clone()));
            }
        }
        lines.push(("SEEN", self.seen.clone()));
        lines
    }
}
