//! Lists, shows and changes the records in a store. See `docs/cli.md`.

mod admin;
mod answer;
mod args;
mod bulk;
mod change;
mod connect;
mod erase;
mod forget;
mod history;
mod keys;
mod list;
mod namespaces;
mod output;
mod progress;
mod resolve;
mod row;
mod select;
mod show;
mod steps;
mod stored;
mod time;

use std::process::ExitCode;

use clap::Parser;
use tower::BoxError;

use crate::{
    admin::Admin,
    args::{Args, Command, StepCommand},
    change::Change,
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
        Command::List(list) => list::run(admin, &list, format).await,
        Command::Hold(args) => change::run(admin, &args, Change::Hold, format).await,
        Command::Resume(args) => change::run(admin, &args, Change::Resume, format).await,
        Command::GiveUp(args) => change::run(admin, &args, Change::GiveUp, format).await,
        Command::Step(StepCommand::Set { args, result }) => {
            change::run(
                admin,
                &args.change,
                Change::SetStep(args.step(), &result),
                format,
            )
            .await
        }
        Command::Step(StepCommand::Clear(args)) => {
            change::run(admin, &args.change, Change::ClearStep(args.step()), format).await
        }
        Command::Show(show) => show::run(admin, &show, format).await,
        Command::Resolve(resolve) => resolve::run(admin, &resolve, format).await,
        Command::Erase(erase) => erase::run(admin, &erase, format).await,
        Command::Forget(forget) => forget::run(admin, &forget, format).await,
    }
}
