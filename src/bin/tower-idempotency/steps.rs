//! What is printed about a record's steps.

use std::fmt;

use serde::Serialize;
use tower_idempotency::{StepProgress, StoredStep, store::Entry};

use crate::{output, time::Time};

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
    pub(crate) undo: bool,
    /// Why a step that has started is not done.
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Outcome>,
    began_at: Option<Time>,
    ended_at: Option<Time>,
    /// As private as a body, so it is absent unless the operator asks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) result: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StepState {
    Done,
    /// It began, and has no result.
    Started,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    UnderWay,
    Unknown,
    Unkept,
}

impl Step {
    fn times(&self) -> String {
        let began = self.began_at.map(|time| format!("began {time}"));
        let at = (self.ended_at.map(|time| format!(" {time}"))).unwrap_or_default();
        let end = match self.outcome {
            None => format!("ended{at}"),
            Some(Outcome::UnderWay) => "was under way, and may have taken effect".into(),
            Some(Outcome::Unknown) => format!("was under way, and was called unknown{at}"),
            Some(Outcome::Unkept) => format!("ended{at} with a result that could not be kept"),
        };
        Vec::from_iter(began.into_iter().chain([end])).join(", ")
    }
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
            undo: step.is_undo,
            outcome: match step.progress {
                StepProgress::Done => None,
                StepProgress::UnderWay => Some(Outcome::UnderWay),
                StepProgress::Unkept => Some(Outcome::Unkept),
                _ => Some(Outcome::Unknown),
            },
            began_at: step.began_at.map(Time),
            ended_at: step.ended_at.map(Time),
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

    /// A line for each step, one for its times, and one for its result.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        if !self.resumable {
            return vec![("RESUMABLE", "no".into())];
        }
        let count = self.summary(|steps| steps.len().to_string());
        let mut lines = vec![("RESUMABLE", "yes".into()), ("STEPS", count)];
        for step in self.recorded() {
            // The name comes last, since it may hold spaces.
            let line = format!("{}  {:<7}  {}", step.key, step.state, step.name);
            lines.push((if step.undo { "UNDO" } else { "STEP" }, line));
            lines.push(("TIMES", step.times()));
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
