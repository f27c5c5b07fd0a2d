//! Transfers that are recorded exactly once, however often this process is killed.
//!
//! ```sh
//! cargo run --example ledger --features postgres -- --database postgres://localhost/ledger
//! ```

use std::{error::Error, net::SocketAddr, num::NonZeroU64, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{self, Next},
    response::Response,
    routing::post,
};
use clap::Parser;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgPool;
use tokio::net::TcpListener;
use tower_idempotency::{
    Idempotency, IdempotencyLayer, Isolation, OnAbandoned, PostgresStore, Scope, Transaction,
};

/// A ledger whose transfers are recorded exactly once.
#[derive(Parser)]
struct Args {
    /// The address to listen on.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The PostgreSQL database, in which the tables are created.
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    database: String,
    /// How long a claim outlives a process that died.
    #[arg(long, value_name = "N", default_value = "30000")]
    lock_timeout_ms: NonZeroU64,
}

// The key is a column only so that you can count its rows: no constraint keeps them to one.
const SCHEMA: &str = "
    SELECT pg_advisory_xact_lock(hashtext('transfers'));
    CREATE TABLE IF NOT EXISTS transfers (
        id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        user_name       text NOT NULL,
        idempotency_key text,
        from_account    text NOT NULL,
        to_account      text NOT NULL,
        amount          bigint NOT NULL
    )";

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let args = Args::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    let store = PostgresStore::connect(&args.database).await?;
    let pool = store.pool().clone();
    sqlx::raw_sql(SCHEMA).execute(&pool).await?;

    let user = Scope::user(|request| request.extensions.get().map(|User(name)| name.clone()));
    let exactly_once = IdempotencyLayer::new(store, user)
        .transaction(Isolation::ReadCommitted)
        // An attempt that died or failed has written nothing, so its retry can run.
        .on_abandoned(OnAbandoned::Rerun)
        .release_if(|response| response.status.is_server_error())
        .lock_timeout(Duration::from_millis(args.lock_timeout_ms.get()));
    let app = Router::new()
        .route(
            "/transfers",
            post(transfer).layer(exactly_once.clone()).get(list),
        )
        .layer(middleware::from_fn(authenticate))
        .with_state(pool);

    let listener = TcpListener::bind(args.listen).await?;
    let address = listener.local_addr()?;
    println!(
        r#"Listening on http://{address}

Send this as often as you like, and kill the server whenever you like:
  curl -i http://{address}/transfers -H 'Authorization: Bearer alice' -H 'Idempotency-Key: rent' \
    -H 'Content-Type: application/json' -d '{{"from":"a","to":"b","amount":1}}'
There is one transfer:
  curl http://{address}/transfers -H 'Authorization: Bearer alice'"#
    );
    Ok(exactly_once.serve(listener, app).await?)
}

#[derive(Clone)]
struct User(String);

/// Stands in for real authentication: the bearer token is the user's name.
async fn authenticate(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let header = request.headers().get(AUTHORIZATION);
    let name = header.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let user = User(name.ok_or(StatusCode::UNAUTHORIZED)?.to_owned());
    request.extensions_mut().insert(user);
    Ok(next.run(request).await)
}

#[derive(Deserialize)]
struct Transfer {
    from: String,
    to: String,
    amount: i64,
}

type Failure = (StatusCode, &'static str);

async fn transfer(
    mut transaction: Transaction,
    idempotency: Option<Idempotency>,
    Extension(User(user)): Extension<User>,
    Json(Transfer { from, to, amount }): Json<Transfer>,
) -> Result<(StatusCode, Json<Value>), Failure> {
    if amount <= 0
        || [&from, &to]
            .iter()
            .any(|name| name.is_empty() || name.contains('\0'))
    {
        return Err((
            StatusCode::BAD_REQUEST,
            "name two accounts and a positive amount\n",
        ));
    }
    let mut connection = transaction.connection().await.map_err(unavailable)?;
    let id: i64 = sqlx::query_scalar(
        "INSERT INTO transfers (user_name, idempotency_key, from_account, to_account, amount)
         VALUES ($1, $2, $3, $4, $5) RETURNING id",
    )
    .bind(user)
    .bind(idempotency.as_ref().map(Idempotency::key))
    .bind(&from)
    .bind(&to)
    .bind(amount)
    .fetch_one(&mut *connection)
    .await
    .map_err(unavailable)?;
    Ok((StatusCode::CREATED, Json(to_json((id, from, to, amount)))))
}

/// The user's latest hundred transfers.
async fn list(
    State(pool): State<PgPool>,
    Extension(User(user)): Extension<User>,
) -> Result<Json<Value>, Failure> {
    let rows = sqlx::query_as(
        "SELECT id, from_account, to_account, amount FROM transfers
         WHERE user_name = $1 ORDER BY id DESC LIMIT 100",
    );
    let rows = rows
        .bind(user)
        .fetch_all(&pool)
        .await
        .map_err(unavailable)?;
    Ok(Json(rows.into_iter().map(to_json).collect()))
}

fn to_json((id, from, to, amount): (i64, String, String, i64)) -> Value {
    json!({ "id": id, "from": from, "to": to, "amount": amount })
}

fn unavailable(error: sqlx::Error) -> Failure {
    tracing::warn!(%error, "a query failed");
    (StatusCode::SERVICE_UNAVAILABLE, "retry with the same key\n")
}
