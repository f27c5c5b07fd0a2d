use std::{net::IpAddr, num::NonZeroUsize, path::PathBuf};

use clap::{ArgGroup, Parser, Subcommand, builder::NonEmptyStringValueParser};
use tower_idempotency::store::StorageKey;

use crate::{answer::Answer, output::Format, row::State};

/// The filters that say whose record is meant, which an ID says already.
const NAMES: [&str; 6] = ["key", "user", "ip", "global", "job", "namespace"];

const EXAMPLES: &str = r#"After a crash:
  export TOWER_IDEMPOTENCY_STORE=postgres://app:password@db/shop
  tower-idempotency list --state abandoned
  # Ask your provider about a request's downstream key, or about the key of one of its steps:
  tower-idempotency show --key order-7 --user alice --step charge
  # If its work happened, give its client the result:
  tower-idempotency resolve --key order-7 --user alice --status 201 --body '{"id":7}'
  # If not, let its client's retry run:
  tower-idempotency forget --key order-7 --user alice"#;

const ANSWERS: &str = r#"Examples:
  tower-idempotency resolve --key order-7 --user alice --status 201 --body '{"id":7}'
  tower-idempotency resolve ID --status 200 -H 'content-type: text/html' --body-file receipt.html
  tower-idempotency resolve ID --status 200 -H 'grpc-status: 9' -H 'grpc-message: declined'
  tower-idempotency resolve --job --namespace shipping --key order-7 --result '{"parcel":7}'"#;

/// Lists, shows, resolves, erases and forgets the idempotency keys in a store.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten, next_help_heading = "Store and output")]
    pub(crate) store: StoreArgs,
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
}

impl Args {
    pub(crate) fn format(&self) -> Format {
        if self.json {
            Format::Json
        } else {
            Format::Text
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct StoreArgs {
    /// redis://…, valkey://…, postgres://… or sqlite:PATH; the variable keeps a password out of `ps`
    #[arg(long = "store", global = true)]
    #[arg(env = "TOWER_IDEMPOTENCY_STORE", hide_env_values = true)]
    pub(crate) url: Option<String>,
    /// The PostgreSQL or SQLite table, if the application chose one
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) table: Option<String>,
    /// The Redis key prefix, if the application chose one
    #[arg(long, global = true)]
    pub(crate) prefix: Option<String>,
    /// A file of the application's encryption keys, each as 64 hexadecimal digits; or put the keys
    /// in TOWER_IDEMPOTENCY_KEYRING
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) keyring_file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List records, oldest first
    List(ListArgs),
    /// Show one record, its steps and its stored response
    Show(ShowArgs),
    /// Store the answer for an abandoned key; retries replay it, and nothing runs for the key again
    #[command(after_help = ANSWERS)]
    Resolve(ResolveArgs),
    /// Remove records' responses and steps for good; their keys stay used, and nothing runs again
    ///
    /// This is the command for a request to delete someone's data. Retries get `response_erased`
    /// until the record would have expired.
    Erase(EraseArgs),
    /// Delete records, so that the next request with their key RUNS THE HANDLER AGAIN
    ///
    /// Only abandoned records are forgotten unless you say more: a completed one needs
    /// `--state completed`, and a running or unreadable one needs `--force`. A resumable one that
    /// has not completed also needs `--discard-steps`.
    Forget(ForgetArgs),
}

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// Stop at the first N records found, which need not be the oldest
    #[arg(long, value_name = "N")]
    pub(crate) limit: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(clap::Args)]
pub(crate) struct ShowArgs {
    /// Print the response's body and cookies, and the steps' results too
    #[arg(long)]
    pub(crate) body: bool,
    /// Print only the key of this step, even if it was interrupted and so is not in the record
    #[arg(long, value_name = "NAME", value_parser = step_name, conflicts_with = "body")]
    pub(crate) step: Option<String>,
    #[command(flatten)]
    pub(crate) record: OneRecord,
}

#[derive(clap::Args)]
pub(crate) struct ResolveArgs {
    #[command(flatten)]
    pub(crate) record: OneRecord,
    #[command(flatten)]
    pub(crate) answer: Answer,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("record").args(["id", "key"]).required(true))]
pub(crate) struct OneRecord {
    /// The record's ID, as `list` prints it
    #[arg(value_parser = id, conflicts_with_all = NAMES, conflicts_with = "states")]
    pub(crate) id: Option<StorageKey>,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("records").args(["ids", "states"]).args(NAMES).required(true).multiple(true))]
pub(crate) struct ForgetArgs {
    /// Records' IDs, as `list` prints them
    #[arg(value_name = "ID", value_parser = id, conflicts_with_all = NAMES)]
    pub(crate) ids: Vec<StorageKey>,
    /// Do not ask before forgetting in bulk
    #[arg(long, short)]
    pub(crate) yes: bool,
    /// Forget running and unreadable records too; a retry may then overlap a running handler
    #[arg(long)]
    pub(crate) force: bool,
    /// Forget unfinished resumable records too; their `once` and `transaction` steps then RUN AGAIN
    #[arg(long)]
    pub(crate) discard_steps: bool,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("records").arg("ids").args(NAMES).required(true).multiple(true))]
pub(crate) struct EraseArgs {
    /// Records' IDs, as `list` prints them
    #[arg(value_name = "ID", value_parser = id, conflicts_with_all = NAMES, conflicts_with = "states")]
    pub(crate) ids: Vec<StorageKey>,
    /// Do not ask before erasing in bulk
    #[arg(long, short)]
    pub(crate) yes: bool,
    #[command(flatten)]
    pub(crate) filters: Filters,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(crate) struct Filters {
    /// Only these states, separated by commas; `abandoned` means that the outcome is unknown
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    #[arg(ignore_case = true)]
    pub(crate) states: Vec<State>,
    /// Only this key, without the quotes that a client may have put around it
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) key: Option<String>,
    /// Only this user's scope
    #[arg(long, group = "scope", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) user: Option<String>,
    /// Only this address's scope
    #[arg(long, group = "scope")]
    pub(crate) ip: Option<IpAddr>,
    /// Only the global scope
    #[arg(long, group = "scope")]
    pub(crate) global: bool,
    /// Only jobs
    #[arg(long, group = "scope")]
    pub(crate) job: bool,
    /// Only this namespace; '' is the default one
    #[arg(long)]
    pub(crate) namespace: Option<String>,
}

impl Filters {
    pub(crate) fn allow(&self, state: State) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }
}

fn step_name(text: &str) -> Result<String, &'static str> {
    match text.len() {
        1..=255 => Ok(text.to_owned()),
        _ => Err("a step's name has 1 to 255 bytes"),
    }
}

fn id(text: &str) -> Result<StorageKey, &'static str> {
    StorageKey::from_hex(text)
        .ok_or("an ID is 64 hexadecimal digits; to name a client's key, use --key")
}
