//! What is printed about a record's steps.

use std::fmt;

use serde::Serialize;
use tower_idempotency::{StoredStep, store::Entry};

use crate::output;

#[derive(Serialize)]
pub(crate) struct Steps {
    pub(crate) resumable: bool,
    /// `None` if they cannot be decoded.
    steps: Option<Vec<Step>>,
    /// Why not.
    #[serde(skip_serializing_if = "Option::is_none")]
    steps_cause: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Step {
    pub(crate) name: String,
    pub(crate) key: String,
    pub(crate) state: StepState,
    /// As private as a body, so it is absent unless the operator asks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) result: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StepState {
    Done,
    /// It has no result.
    Started,
}

impl Steps {
    pub(crate) fn new(entry: &Entry, with_results: bool) -> Self {
        let step = |step: StoredStep| Step {
            name: step.name,
            key: step.key,
            state: match step.result {
                Some(_) => StepState::Done,
                None => StepState::Started,
            },
            result: (step.result.filter(|_| with_results)).map(|json| output::decode(&json)),
        };
        let stored = StoredStep::from_entry(entry);
        Self {
            resumable: entry.steps.is_some(),
            steps_cause: (stored.as_ref().err()).map(|error| error.get_ref().to_string()),
            steps: (stored.ok()).map(|steps| steps.into_iter().map(step).collect()),
        }
    }

    /// Those that can be decoded, oldest first.
    pub(crate) fn recorded(&self) -> &[Step] {
        self.steps.as_deref().unwrap_or_default()
    }

    /// All of them in one cell, which is empty unless the record is resumable.
    pub(crate) fn cell(&self) -> String {
        self.summary(|steps| {
            let step = |step: &Step| format!("{}:{}:{}", step.name, step.state, step.key);
            Vec::from_iter(steps.iter().map(step)).join(",")
        })
    }

    /// A line for each step, and one for its result.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        if !self.resumable {
            return vec![("RESUMABLE", "no".into())];
        }
        let count = self.summary(|steps| steps.len().to_string());
        let mut lines = vec![("RESUMABLE", "yes".into()), ("STEPS", count)];
        for step in self.recorded() {
            // The name comes last, since it may hold spaces.
            let line = format!("{}  {:<7}  {}", step.key, step.state, step.name);
            lines.push(("STEP", line));
            lines.extend(step.result.clone().map(|result| ("RETURNED", result)));
        }
        lines
    }

    fn summary(&self, of_some: impl FnOnce(&[Step]) -> String) -> String {
        match (&self.steps_cause, self.recorded()) {
            _ if !self.resumable => String::new(),
            (Some(cause), _) => format!("unreadable: {cause}"),
            (None, []) => "none".into(),
            (None, steps) => of_some(steps),
        }
    }
}

impl fmt::Display for StepState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Done => "done",
            Self::Started => "started",
        })
    }
}
