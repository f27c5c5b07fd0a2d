//! Runs one statement that is safe to repeat, whatever the connection leads to.

use std::sync::Arc;

use futures_util::FutureExt;
use sqlx::{Connection, postgres::PgRow};

use super::{
    connections::Connections,
    dial::Session,
    error::is_serialization_failure,
    statements::{Statement, Statements},
};
use crate::{store::StoreError, unparked::unparked};

/// The limits keep a frozen process from holding a key's lock. They are local, as is the isolation
/// level, because a connection pooler would pass a session's settings on to the application.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '5s'";

pub(super) async fn fetch(
    connections: &Arc<Connections>,
    sql: &Arc<Statements>,
    statement: impl Fn(&Statements) -> Statement<'static> + Send + Sync + 'static,
) -> Result<Vec<PgRow>, StoreError> {
    let (connections, sql) = (Arc::clone(connections), Arc::clone(sql));
    unparked(async move {
        let statement = &|| statement(&sql);
        (connections.run(|session, _| fetch_on(session, statement).boxed())).await
    })
    .await
}

/// Behind a pooler the default level can rise while a connection is open. A statement that then loses
/// a race runs again at READ COMMITTED, where it cannot.
pub(super) async fn fetch_on(
    session: &mut Session,
    statement: &(impl Fn() -> Statement<'static> + Sync),
) -> sqlx::Result<Vec<PgRow>> {
    let connection = &mut session.connection;
    if !session.needs_transaction {
        match statement().fetch_all(&mut *connection).await {
            Err(error) if is_serialization_failure(&error) => {}
            rows => return rows,
        }
    }
    let mut transaction = connection.begin_with(BEGIN).await?;
    let rows = statement().fetch_all(&mut *transaction).await?;
    transaction.commit().await.map(|()| rows)
}
