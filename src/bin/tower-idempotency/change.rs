//! The commands that change one unfinished record.

use tower::BoxError;
use tower_idempotency::store::{ChangeError, Entry, StepName, StoreAdmin};

use crate::{
    admin::Admin,
    args::{ChangeArgs, StepArgs},
    output::{self, Format},
    row::Row,
    select::{self, NO_RECORD},
    show,
    steps::Steps,
};

#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    Hold,
    Resume,
    GiveUp,
    SetStep(StepName<'a>, &'a str),
    ClearStep(StepName<'a>),
}

impl StepArgs {
    pub(crate) fn step(&self) -> StepName<'_> {
        match (self.undo, self.added) {
            (true, _) => StepName::Undo(&self.name),
            (_, true) => StepName::Added(&self.name),
            _ => StepName::Forward(&self.name),
        }
    }
}

/// The record that the operator named, unless it has changed since `show` printed `--seen`.
pub(crate) async fn read(admin: &Admin, args: &ChangeArgs) -> Result<Entry, BoxError> {
    let id = select::one(admin, &args.record).await?;
    let entry = admin.get(&id).await?.ok_or(NO_RECORD)?;
    if (args.seen.as_ref()).is_some_and(|seen| *seen != entry.seen().to_string()) {
        return Err(format!("{}; `show` it again", ChangeError::Changed).into());
    }
    Ok(entry)
}

pub(crate) async fn run(
    admin: &Admin,
    args: &ChangeArgs,
    change: Change<'_>,
    format: Format,
) -> Result<(), BoxError> {
    let (store, seen) = (&admin.store, &read(admin, args).await?);
    if let (Change::SetStep(..) | Change::ClearStep(_), Some(id)) =
        (change, Row::new(seen).missing_key())
    {
        let advice = "give it in TOWER_IDEMPOTENCY_KEYRING or --keyring-file";
        return Err(format!("the steps are encrypted with the key {id}; {advice}").into());
    }
    let reason = args.reason.as_deref().unwrap_or_default();
    let made = match change {
        Change::Hold => store.hold(seen, reason).await,
        Change::Resume => store.resume(seen, reason).await,
        Change::GiveUp => store.give_up(seen, reason).await,
        Change::SetStep(step, json) => store.set_step(seen, step, json, reason).await,
        Change::ClearStep(step) => store.clear_step(seen, step, reason).await,
    };
    made.map_err(|error| match error {
        ChangeError::Store(_) => format!("{error}; `show` tells whether the change was made"),
        _ => format!("nothing was changed: {error}"),
    })?;
    output::note(match change {
        Change::Hold => {
            "held: nothing more starts, but a step that is under way can still take effect"
        }
        Change::Resume => "resumed: the next retry or resumer goes on with it",
        Change::GiveUp => "given up: the next retry or resumer is overdue, and can undo it",
        Change::SetStep(..) | Change::ClearStep(_) => "recorded: the key stays held until `resume`",
    });
    if let Change::SetStep(StepName::Forward(name) | StepName::Undo(name), _) = change
        && !(Steps::new(seen, false).recorded().iter()).any(|step| step.name == name)
    {
        output::note(
            "warning: the record had no step of this name; if it is misspelt, `step clear` it",
        );
    }
    show::print_changed(admin, seen.key.storage_key(), format).await;
    Ok(())
}
