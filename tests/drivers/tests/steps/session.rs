//! One transaction, through any of the drivers.

use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use sea_orm::{ConnectionTrait, DatabaseTransaction, DbBackend, Statement, TransactionTrait};
use sqlx::{AssertSqlSafe, Connection, PgConnection, postgres::PgConnectOptions};
use test_servers::PoolMode;
use tower::BoxError;
use tower_idempotency::StepResult;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Driver {
    Sqlx,
    TokioPostgres,
    Diesel,
    SeaOrm,
}

pub(crate) enum Session {
    Sqlx(PgConnection),
    TokioPostgres(tokio_postgres::Client),
    Diesel(Box<AsyncPgConnection>),
    SeaOrm(DatabaseTransaction),
}

/// What the manual says that an application's own sqlx needs for PgBouncer.
pub(crate) fn fit(options: PgConnectOptions) -> PgConnectOptions {
    match PoolMode::of_this_run() {
        Some(_) => options.extra_float_digits(None).statement_cache_capacity(0),
        None => options,
    }
}

impl Session {
    pub(crate) async fn begin(driver: Driver, url: &str, level: &str) -> Result<Self, BoxError> {
        let mut session = match driver {
            Driver::Sqlx => Self::Sqlx(PgConnection::connect_with(&fit(url.parse()?)).await?),
            Driver::TokioPostgres => {
                let (client, io) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
                tokio::spawn(io);
                Self::TokioPostgres(client)
            }
            Driver::Diesel => Self::Diesel(Box::new(AsyncPgConnection::establish(url).await?)),
            Driver::SeaOrm => {
                let mut options = sea_orm::ConnectOptions::new(url);
                options.map_sqlx_postgres_opts(fit);
                Self::SeaOrm(sea_orm::Database::connect(options).await?.begin().await?)
            }
        };
        if !matches!(session, Self::SeaOrm(_)) {
            session.execute("BEGIN").await?;
        }
        session
            .execute(&format!("SET TRANSACTION ISOLATION LEVEL {level}"))
            .await?;
        Ok(session)
    }

    pub(crate) async fn execute(&mut self, sql: &str) -> Result<(), BoxError> {
        match self {
            Self::Sqlx(it) => _ = sqlx::raw_sql(AssertSqlSafe(sql)).execute(it).await?,
            Self::TokioPostgres(it) => it.batch_execute(sql).await?,
            Self::Diesel(it) => it.batch_execute(sql).await?,
            Self::SeaOrm(it) => _ = it.execute_unprepared(sql).await?,
        }
        Ok(())
    }

    pub(crate) async fn record<T>(&mut self, result: &StepResult<T>) -> Result<(), BoxError> {
        let (sql, parameter) = (result.sql(), result.parameter());
        match self {
            Self::Sqlx(it) => {
                _ = sqlx::query(AssertSqlSafe(sql))
                    .bind(parameter)
                    .execute(it)
                    .await?
            }
            Self::TokioPostgres(it) => _ = it.execute(sql, &[&parameter]).await?,
            Self::Diesel(it) => {
                let query = diesel::sql_query(sql).bind::<diesel::sql_types::Text, _>(parameter);
                diesel_async::RunQueryDsl::execute(query, &mut **it).await?;
            }
            Self::SeaOrm(it) => {
                let values = [parameter.into()];
                it.execute_raw(Statement::from_sql_and_values(
                    DbBackend::Postgres,
                    sql,
                    values,
                ))
                .await?;
            }
        }
        Ok(())
    }
}
