//! Applies the migrations that are missing, and checks that the tables can be used.

use std::time::Duration;

use sqlx::{Connection, PgConnection};
use tokio::time::timeout;
use tower::BoxError;

use super::{
    batched::Read,
    dial::Session,
    error::{connect_error_kind, is_disconnect, is_lock_failure, is_read_only, pooler_cure},
    fetch::BEGIN,
    migrations::{MIGRATIONS, Migration},
    peer::Peer,
    statements::Statements,
};
use crate::store::{
    ConnectErrorKind::{self, Unreachable, Unusable},
    StorageKey,
    sql::Table,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A migration that makes an index reads the whole table, at about a million rows a second.
const MIGRATION_TIMEOUT: Duration = Duration::from_mins(15);

/// Instances take turns, since concurrent `CREATE TABLE`s collide in the catalogue. The lock's number
/// spells `idempote`. Every request queues behind a migration that waits for a table, so that wait
/// is short. Reading the catalogue makes the session forget that a table was missing before the lock.
const BEGIN_MIGRATING: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL idle_in_transaction_session_timeout = '5s'; \
    SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; \
    SELECT pg_advisory_xact_lock(x'6964656d706f7465'::bigint); SET LOCAL lock_timeout = '2s'; \
    SELECT FROM pg_class LIMIT 0";

const WRITABLE: &str = "
    SELECT bool_and(has_table_privilege(name, privilege))
        AND current_setting('transaction_read_only') = 'off'
    FROM unnest($1::text[]) AS name,
        unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege";

const DURABLE: &str =
    "SELECT 'off' NOT IN (current_setting('fsync'), current_setting('synchronous_commit'))";

/// The schema of the records, as an identifier.
const LOCATE: &str = r#"
    SELECT relnamespace::regnamespace::text FROM pg_class
    WHERE oid = '"idempotency_records"'::regclass"#;

const HAS_NAMESAKE: &str = r#"
    SELECT EXISTS (SELECT FROM pg_class ours JOIN pg_class other USING (relname, relkind)
        WHERE ours.oid = '"idempotency_records"'::regclass AND other.oid <> ours.oid
            AND has_table_privilege(other.oid, 'INSERT'))"#;

pub(super) struct SetUp<'a> {
    pub(super) table: &'a Table,
    /// The table's name as the application gave it.
    pub(super) name: &'a str,
    pub(super) may_create: bool,
}

impl SetUp<'_> {
    pub(super) async fn run(&self, session: &mut Session) -> Result<Statements, Failure> {
        if let Some(sql) = in_time(self.check(session)).await? {
            return Ok(sql);
        }
        let too_slow = |_| Failure(Unreachable, "the migrations did not end in time".into());
        (timeout(MIGRATION_TIMEOUT, self.migrate(session)).await).map_err(too_slow)?
    }

    /// `None` if a migration is missing, and may be applied. It is one transaction, so that a pooler
    /// sends all of it over one server connection.
    async fn check(&self, session: &mut Session) -> Result<Option<Statements>, Failure> {
        let mut transaction = session.connection.begin_with(BEGIN).await?;
        let sql = match self.next_migration(&mut transaction).await? {
            None => Some(self.prepare(session.peer, &mut transaction).await?),
            Some(_) if self.may_create => None,
            Some((missing, _)) => return Err(self.lacks(missing, "`create_if_missing` is off")),
        };
        transaction.commit().await?;
        Ok(sql)
    }

    /// It is one transaction too, so a start that is killed leaves all of it to the next.
    async fn migrate(&self, session: &mut Session) -> Result<Statements, Failure> {
        let mut transaction = session.connection.begin_with(BEGIN_MIGRATING).await?;
        while let Some((next, table)) = self.next_migration(&mut transaction).await? {
            match sqlx::raw_sql(table.statement(next.sql))
                .execute(&mut *transaction)
                .await
            {
                Err(error) if is_lock_failure(&error) => {
                    let (number, name) = (next.number, self.name);
                    let cause = format!(
                        "migration {number} could not lock the table {name}, which a long \
                         transaction is using: try again when that has ended"
                    );
                    return Err(Failure(Unreachable, cause.into()));
                }
                Err(error) if is_disconnect(&error) && !is_read_only(&error) => {
                    return Err(error.into());
                }
                Err(sqlx::Error::Database(error)) => return Err(self.lacks(next, error.message())),
                applied => applied?,
            };
        }
        let sql = self.prepare(session.peer, &mut transaction).await?;
        transaction.commit().await?;
        Ok(sql)
    }

    /// The first that is missing, and the table to apply it to.
    async fn next_migration(
        &self,
        connection: &mut PgConnection,
    ) -> sqlx::Result<Option<(&'static Migration, Table)>> {
        let [first, later @ ..] = &MIGRATIONS;
        if !first.is_applied(self.table, connection).await? {
            return Ok(Some((first, self.table.clone())));
        }
        let table = self.locate(connection).await?;
        for migration in later {
            if !migration.is_applied(&table, connection).await? {
                return Ok(Some((migration, table)));
            }
        }
        Ok(None)
    }

    fn lacks(&self, migration: &Migration, reason: &str) -> Failure {
        let (name, number) = (self.name, migration.number);
        let state = match number {
            1 => "does not exist",
            _ => "is of an earlier version",
        };
        let cause = format!(
            "the table {name} {state}, and migration {number} could not be applied ({reason}): \
             connect once as the tables' owner, or apply `PostgresStoreBuilder::migrations` yourself"
        );
        Failure(Unusable, cause.into())
    }

    /// The table with its schema named, because a handler may change its search path.
    async fn locate(&self, connection: &mut PgConnection) -> sqlx::Result<Table> {
        let schema = sqlx::query_scalar::<_, String>(self.table.statement(LOCATE));
        Ok(self.table.in_schema(&schema.fetch_one(connection).await?))
    }

    async fn prepare(
        &self,
        peer: Peer,
        connection: &mut PgConnection,
    ) -> Result<Statements, Failure> {
        if peer != Peer::Server {
            self.check_unambiguous(connection).await?;
        }
        let table = self.locate(connection).await?;
        if self.may_create {
            self.check_writable(&table, connection).await?;
        }
        let sql = Statements::new(&table);
        // It names every column that is read, so it fails on a table that is somebody else's.
        let probe = Read::Head(StorageKey::from_bytes([0; 32])).alone(&sql);
        probe.execute(connection).await?;
        Ok(sql)
    }

    async fn ask(&self, question: &str, connection: &mut PgConnection) -> sqlx::Result<bool> {
        let question = sqlx::query_scalar(self.table.statement(question));
        question.fetch_one(connection).await
    }

    /// A pooler's server connections can each have another search path, left by whoever set it last.
    /// Two instances could then settle on two tables, and each run the same request.
    async fn check_unambiguous(&self, connection: &mut PgConnection) -> Result<(), Failure> {
        if !self.name.contains('.') && self.ask(HAS_NAMESAKE, connection).await? {
            let cause = format!(
                "more than one schema has a table {0}, and through a connection pooler the search \
                 path cannot choose between them: name the table as schema.{0}",
                self.name
            );
            return Err(Failure(Unusable, cause.into()));
        }
        Ok(())
    }

    async fn check_writable(
        &self,
        table: &Table,
        connection: &mut PgConnection,
    ) -> Result<(), Failure> {
        let names = ["", "_entries", "_leases", "_steps"]
            .map(|suffix| table.rename(&format!("\"idempotency_records{suffix}\"")));
        let is_writable = sqlx::query_scalar::<_, bool>(WRITABLE).bind(&names[..]);
        if !is_writable.fetch_one(&mut *connection).await? {
            let cause = format!(
                "the server is read-only, or the role may not SELECT, INSERT, UPDATE and DELETE in \
                 {0}, {0}_entries, {0}_leases and {0}_steps",
                self.name
            );
            return Err(Failure(Unusable, cause.into()));
        }
        if !self.ask(DURABLE, connection).await? {
            tracing::warn!(
                "PostgreSQL has fsync or synchronous_commit off: a crash of the server can lose \
                 records, and their retries then run again"
            );
        }
        Ok(())
    }
}

pub(super) async fn in_time<T>(
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let silent = |_| Failure(Unreachable, "no answer in 10 seconds".into());
    timeout(CONNECT_TIMEOUT, step).await.map_err(silent)?
}

pub(super) struct Failure(pub(super) ConnectErrorKind, pub(super) BoxError);

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        let kind = connect_error_kind(&error);
        match (pooler_cure(&error), error) {
            (Some(cure), sqlx::Error::Database(error)) => {
                Self(kind, format!("{}: {cure}", error.message()).into())
            }
            (None, sqlx::Error::Database(error)) => Self(kind, error.message().into()),
            (_, sqlx::Error::Configuration(cause)) => Self(kind, cause),
            (_, other) => Self(kind, other.into()),
        }
    }
}
