//! An operator's word on one step, as an entry of the journal.

use bytes::Bytes;

use super::{
    entry::{End, Kind, Name, Note, Start, millis},
    error::LONGEST_NAME,
    history::History,
};
use crate::{
    admin::{ChangeError, Entry, StepName},
    record::Command,
};

/// Gives the step the result `json`, or with none withdraws it.
pub(crate) fn amend(
    seen: &Entry,
    step: StepName<'_>,
    json: Option<&str>,
) -> Result<Command, ChangeError> {
    let (StepName::Forward(text) | StepName::Added(text) | StepName::Undo(text)) = step;
    if !(1..=LONGEST_NAME).contains(&text.len()) {
        return Err(ChangeError::InvalidName);
    }
    let name = Name {
        text: text.to_owned(),
        is_undo: matches!(step, StepName::Undo(_)),
    };
    let (envelopes, entries) = (seen.envelopes()?, seen.steps.as_deref().unwrap_or_default());
    let history = History::open(&envelopes, entries)?;
    let recorded = history.steps.iter().find(|step| step.name == name);
    let is_added = match recorded {
        Some(step) => step.start.as_ref().is_some_and(|start| start.is_added),
        None if json.is_none() => return Err(ChangeError::NoSuchStep),
        None => matches!(step, StepName::Added(_)),
    };
    if history.mark.is_some() && !name.is_undo && !is_added {
        return Err(ChangeError::UndoHasBegun);
    }

    let replaces_last = recorded.is_some_and(|step| step.end.is_some());
    let mut note = match entries.last().filter(|_| replaces_last) {
        // What it says of the order of other steps must stay.
        Some(last) => match Note::open(&envelopes, last)? {
            (of, Kind::End, note) if of == name => note,
            _ => return Err(ChangeError::HasLaterEntries),
        },
        None => Note::default(),
    };
    note.age = millis(seen.age());
    note.end = json.map(|json| End::Result(Bytes::from(json.to_owned())));
    if recorded.is_none() && is_added {
        note.start.insert(Start::default()).is_added = true;
    }
    let kind = json.map_or(Kind::Withdrawal, |_| Kind::End);
    Ok(Command::Amend {
        entry: note.seal(&envelopes, &name, kind),
        replaces_last,
    })
}
