//! Creates the tables that are missing, and checks that they can be used.

use sqlx::{Connection, PgConnection};
use tower::BoxError;

use super::{
    batched::Read,
    dial::Session,
    error::{connect_error_kind, pooler_cure},
    fetch::BEGIN,
    peer::Peer,
    statements::{SCHEMA, Statements},
    steps::{self, StepsTable},
};
use crate::store::{
    ConnectErrorKind::{self, Unusable},
    StorageKey,
    sql::Table,
};

/// Concurrent `CREATE TABLE`s collide in the catalogue, even with `IF NOT EXISTS`. The lock's number
/// spells `idempote`.
const BEGIN_SET_UP: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL idle_in_transaction_session_timeout = '5s'; \
    SELECT pg_advisory_xact_lock(x'6964656d706f7465'::bigint)";

const EXISTS: &str = r#"SELECT to_regclass('"idempotency_records"') IS NOT NULL"#;

const WRITABLE: &str = r#"
    SELECT bool_and(has_table_privilege(name, privilege))
        AND current_setting('transaction_read_only') = 'off'
    FROM unnest(ARRAY['"idempotency_records"', '"idempotency_records_leases"']) AS name,
        unnest(ARRAY['INSERT', 'UPDATE', 'DELETE']) AS privilege"#;

const DURABLE: &str =
    "SELECT 'off' NOT IN (current_setting('fsync'), current_setting('synchronous_commit'))";

/// The schema of the records as an identifier, and their table's whole name as a literal.
const LOCATE: &str = r#"
    SELECT relnamespace::regnamespace::text,
        quote_literal(relnamespace::regnamespace::text || '.' || quote_ident(relname))
    FROM pg_class WHERE oid = '"idempotency_records"'::regclass"#;

const HAS_NAMESAKE: &str = r#"
    SELECT EXISTS (SELECT FROM pg_class ours JOIN pg_class other USING (relname, relkind)
        WHERE ours.oid = '"idempotency_records"'::regclass AND other.oid <> ours.oid
            AND has_table_privilege(other.oid, 'INSERT'))"#;

/// Routes without steps must work on the first release's tables, with its rights.
const SHOULD_CREATE_STEPS: &str = r#"
    SELECT to_regclass($1) IS NULL AND has_schema_privilege(relnamespace, 'CREATE')
    FROM pg_class WHERE oid = '"idempotency_records"'::regclass"#;

const STEPS_USABLE: &str = "
    SELECT coalesce(bool_and(has_table_privilege(to_regclass($1), privilege)), false)
    FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege";

pub(super) struct SetUp<'a> {
    pub(super) table: &'a Table,
    /// The table's name as the application gave it.
    pub(super) name: &'a str,
    pub(super) may_create: bool,
}

impl SetUp<'_> {
    /// It is one transaction, so that a pooler sends all of it over one server connection.
    pub(super) async fn run(
        &self,
        session: &mut Session,
    ) -> Result<(Statements, StepsTable), Failure> {
        let begin = if self.may_create { BEGIN_SET_UP } else { BEGIN };
        let mut transaction = session.connection.begin_with(begin).await?;
        if self.may_create && !self.ask(EXISTS, &mut transaction).await? {
            let schema = sqlx::raw_sql(self.table.statement(SCHEMA));
            schema.execute(&mut *transaction).await?;
        }
        if session.peer != Peer::Server {
            self.check_unambiguous(&mut transaction).await?;
        }
        // From here on the schema is named, because a handler may change its search path.
        let locate = sqlx::query_as::<_, (String, String)>(self.table.statement(LOCATE));
        let (schema, literal) = locate.fetch_one(&mut *transaction).await?;
        let table = self.table.in_schema(&schema);
        let sql = Statements::new(&table, &literal);
        // It names every column that is read, so it fails on a table that is somebody else's.
        let probe = Read(StorageKey::from_bytes([0; 32])).alone(&sql);
        probe.execute(&mut *transaction).await?;
        if self.may_create {
            self.check_writable(&mut transaction).await?;
        }
        let steps = self.steps(&table, &mut transaction).await?;
        transaction.commit().await?;
        Ok((sql, steps))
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

    async fn check_writable(&self, connection: &mut PgConnection) -> Result<(), Failure> {
        if !self.ask(WRITABLE, connection).await? {
            let cause = format!(
                "the server is read-only, or the role may not INSERT, UPDATE and DELETE in {0} \
                 and {0}_leases",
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

    async fn steps(
        &self,
        table: &Table,
        connection: &mut PgConnection,
    ) -> sqlx::Result<StepsTable> {
        let name = table.rename(r#""idempotency_records_steps""#);
        let ask =
            |question| sqlx::query_scalar::<_, bool>(self.table.statement(question)).bind(&name);
        if self.may_create && ask(SHOULD_CREATE_STEPS).fetch_one(&mut *connection).await? {
            let schema = sqlx::raw_sql(table.statement(steps::SCHEMA));
            schema.execute(&mut *connection).await?;
        }
        let is_usable = ask(STEPS_USABLE).fetch_one(connection).await?;
        Ok(StepsTable::new(table, is_usable))
    }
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
            (_, sqlx::Error::Tls(_)) if !sqlx_core::net::tls::available() => {
                let cause = "`sslmode` asks for TLS, which is not compiled in; enable \
                    tower-idempotency's feature `postgres`, or one of sqlx's, such as \
                    `tls-rustls-aws-lc-rs` or `tls-native-tls`";
                Self(ConnectErrorKind::InvalidOptions, cause.into())
            }
            (_, other) => Self(kind, other.into()),
        }
    }
}
