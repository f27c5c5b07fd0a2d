//! Tells the server from a connection pooler, and what can be prepared through one.
//!
//! sqlx prepares a statement in one round trip and executes it in another. A pooler that moves its
//! client to another server connection between the two has it execute somebody else's statement.

use sqlx::{Connection, PgConnection, Row};

/// No pooler passes this start-up parameter on, as its server connections outlive their clients.
const IS_DIRECT: &str = "
    SELECT EXISTS (SELECT FROM pg_settings WHERE name = 'extra_float_digits' AND source = 'client')";

/// A pooler that keeps track of prepared statements gives them names of its own.
const IS_RENAMED: &str = "
    SELECT EXISTS (SELECT FROM pg_prepared_statements
        WHERE statement = current_query() AND NOT starts_with(name, 'sqlx_s_'))";

/// Every sqlx connection numbers its statements from 1, so those that one left clash with the next's.
const DEALLOCATE: &str = "
    DO $$ DECLARE leftover text; BEGIN
        FOR leftover IN SELECT name FROM pg_prepared_statements WHERE starts_with(name, 'sqlx_s_')
        LOOP EXECUTE format('DEALLOCATE %I', leftover); END LOOP;
    END $$";

/// What is at the other end of a connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Peer {
    Server,
    /// It prepares a named statement again on whichever server connection needs it.
    PreparingPooler,
    /// A statement is safe only inside a transaction, which keeps its server connection. A client
    /// cannot see a pooler's mode, so this also stands for one that never moves its clients.
    Pooler,
}

impl Peer {
    /// Takes it for a pooler unless `connection` was opened with `extra_float_digits`.
    pub(super) async fn of(connection: &mut PgConnection) -> sqlx::Result<Self> {
        let is_direct = sqlx::raw_sql(IS_DIRECT).fetch_one(&mut *connection).await?;
        if is_direct.try_get(0)? {
            return Ok(Self::Server);
        }
        let mut transaction = connection.begin().await?;
        forget_statements(&mut transaction).await?;
        let is_renamed = sqlx::query_scalar(IS_RENAMED).fetch_one(&mut *transaction);
        // With no cache the statement had no name, and what it found was another client's.
        let is_renamed = is_renamed.await? && transaction.cached_statements_size() > 0;
        transaction.clear_cached_statements().await?;
        transaction.rollback().await?;
        Ok(if is_renamed {
            Self::PreparingPooler
        } else {
            Self::Pooler
        })
    }
}

/// Makes named statements safe until the end of the open transaction, by starting with none.
pub(super) async fn forget_statements(connection: &mut PgConnection) -> sqlx::Result<()> {
    connection.clear_cached_statements().await?;
    sqlx::raw_sql(DEALLOCATE).execute(connection).await?;
    Ok(())
}
