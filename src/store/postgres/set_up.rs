//! Creates the tables that are missing, and checks that they can be used.

use sqlx::{Connection, PgConnection};
use tower::BoxError;

use super::{
    error::connect_error_kind,
    statements::{SCHEMA, Statements, at_key},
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

const SCHEMA_OF_RECORDS: &str = r#"
    SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = '"idempotency_records"'::regclass"#;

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
    pub(super) async fn run(
        &self,
        connection: &mut PgConnection,
    ) -> Result<(Statements, StepsTable), Failure> {
        let (table, sql) = (self.table, Statements::new(self.table));
        let ask = |question| sqlx::query_scalar::<_, bool>(table.statement(question));
        if self.may_create {
            let mut transaction = connection.begin_with(BEGIN_SET_UP).await?;
            if !ask(EXISTS).fetch_one(&mut *transaction).await? {
                let schema = sqlx::raw_sql(table.statement(SCHEMA));
                schema.execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
        // It names every column that is read, so it fails on a table that is somebody else's.
        let probe = at_key(&sql.read, &StorageKey::from_bytes([0; 32]));
        probe.execute(&mut *connection).await?;
        if self.may_create && !ask(WRITABLE).fetch_one(&mut *connection).await? {
            let cause = format!(
                "the server is read-only, or the role may not INSERT, UPDATE and DELETE in {0} \
                 and {0}_leases",
                self.name
            );
            return Err(Failure(Unusable, cause.into()));
        }
        if self.may_create && !ask(DURABLE).fetch_one(&mut *connection).await? {
            tracing::warn!(
                "PostgreSQL has fsync or synchronous_commit off: a crash of the server can lose \
                 records, and their retries then run again"
            );
        }
        Ok((sql, self.steps(connection).await?))
    }

    async fn steps(&self, connection: &mut PgConnection) -> sqlx::Result<StepsTable> {
        let schema = sqlx::query_scalar::<_, String>(self.table.statement(SCHEMA_OF_RECORDS));
        let table = self
            .table
            .in_schema(&schema.fetch_one(&mut *connection).await?);
        let name = table.rename(r#""idempotency_records_steps""#);
        let ask =
            |question| sqlx::query_scalar::<_, bool>(self.table.statement(question)).bind(&name);
        if self.may_create {
            let mut transaction = connection.begin_with(BEGIN_SET_UP).await?;
            if ask(SHOULD_CREATE_STEPS)
                .fetch_one(&mut *transaction)
                .await?
            {
                let schema = sqlx::raw_sql(table.statement(steps::SCHEMA));
                schema.execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
        let is_usable = ask(STEPS_USABLE).fetch_one(connection).await?;
        Ok(StepsTable::new(&table, is_usable))
    }
}

pub(super) struct Failure(pub(super) ConnectErrorKind, pub(super) BoxError);

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        let kind = connect_error_kind(&error);
        match error {
            sqlx::Error::Database(error) => Self(kind, error.message().into()),
            sqlx::Error::Tls(_) if !sqlx_core::net::tls::available() => {
                let cause = "`sslmode` asks for TLS, which is not compiled in; enable \
                    tower-idempotency's feature `postgres`, or one of sqlx's, such as \
                    `tls-rustls-aws-lc-rs` or `tls-native-tls`";
                Self(ConnectErrorKind::InvalidOptions, cause.into())
            }
            other => Self(kind, other.into()),
        }
    }
}
