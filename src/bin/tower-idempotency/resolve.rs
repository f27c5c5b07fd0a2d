use tower::BoxError;
use tower_idempotency::{
    job,
    store::{Caller, StorageKey},
};

use crate::{
    admin::Admin,
    args::ResolveArgs,
    change,
    output::{self, Format},
    row::{Row, State},
    select, show,
};

pub(crate) async fn run(admin: &Admin, args: &ResolveArgs, format: Format) -> Result<(), BoxError> {
    let mut entry = change::read(admin, &args.change).await?;
    if let Some(reason) = &args.change.reason {
        entry = entry.with_reason(reason);
    }
    let (id, row) = (entry.key.storage_key(), Row::new(&entry));
    if row.state != State::Abandoned {
        let state = row.describe();
        return Err(
            format!("only an abandoned record can be resolved, and this is {state}").into(),
        );
    }

    if let Some(id) = row.missing_key() {
        let advice = "give it in TOWER_IDEMPOTENCY_KEYRING or --keyring-file";
        return Err(format!("the answer must be encrypted with the key {id}; {advice}").into());
    }

    // The body may take long to arrive. Whatever happens to the record meanwhile wins over it.
    let (resolved, answer) = if entry.key.caller() == Caller::Job {
        (
            job::resolve(&admin.store, &entry, args.answer.result()?).await,
            "result".to_owned(),
        )
    } else {
        let response = args.answer.response()?;
        let status = response.status().as_str().to_owned();
        (
            tower_idempotency::resolve(&admin.store, &entry, response).await,
            status,
        )
    };
    match resolved {
        Ok(true) => output::note(format_args!("resolved: retries now get this {answer}")),
        Ok(false) => return Err(lost(admin, id).await.into()),
        Err(error) => {
            return Err(format!("{error}; `show` tells whether the answer was stored").into());
        }
    }
    show::print_changed(admin, id, format).await;
    Ok(())
}

async fn lost(admin: &Admin, id: StorageKey) -> String {
    let now = match select::get(admin, id).await {
        Ok(Some(row)) => format!(", and is now {}", row.describe()),
        Ok(None) => ", and is now gone".into(),
        Err(_) => String::new(),
    };
    format!("nothing was stored: the record changed after it was read{now}")
}
