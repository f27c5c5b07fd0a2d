//! Lists, shows, resolves, erases and forgets the records in a store. See `docs/cli.md`.

mod admin;
mod answer;
mod args;
mod bulk;
mod connect;
mod erase;
mod forget;
mod keys;
mod namespaces;
mod output;
mod progress;
mod resolve;
mod row;
mod select;
mod show;
mod steps;
mod stored;

use std::process::ExitCode;

use clap::Parser;
use tower::BoxError;

use crate::{
    admin::Admin,
    args::{Args, Command},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> Result<(), BoxError> {
    let keyring = keys::read(args.store.keyring_file.as_deref())?;
    let store = connect::open(&args.store).await?;
    let admin = &Admin { store, keyring };
    let format = args.format();
    match args.command {
        Command::List(list) => {
            let rows = select::search(admin, &list.filters, list.limit).await?;
            if rows.is_empty() {
                output::note("no records match");
            }
            output::print(format, &rows, || row::table(&rows))
        }
        Command::Show(show) => show::run(admin, &show, format).await,
        Command::Resolve(resolve) => resolve::run(admin, &resolve, format).await,
        Command::Erase(erase) => erase::run(admin, &erase, format).await,
        Command::Forget(forget) => forget::run(admin, &forget, format).await,
    }
}
