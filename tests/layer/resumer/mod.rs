//! Finishing a request whose client never comes back.

mod kept;
mod tries;

use std::{
    panic::catch_unwind,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    Extension, Router,
    extract::{Path, RawQuery, Request},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::post,
};
use http::{HeaderMap, StatusCode, header};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_idempotency::{
    FingerprintRules, IdempotencyLayer, Keep, MemoryStore, Scope, StepError, Steps, Store,
    StoredStep,
    store::{KeyState, Scan, StoreAdmin},
};

use crate::support::*;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
struct User(String);

/// What a checkout does after its charge.
#[derive(Clone, Copy, Default, PartialEq)]
enum Then {
    #[default]
    Fails,
    Succeeds,
    Hangs,
}

#[derive(Clone, Default)]
struct Shop {
    store: MemoryStore,
    starts: Starts,
    charges: Starts,
    then: Arc<Mutex<Then>>,
}

fn keep() -> Keep {
    Keep::new()
        .extension::<User>("user")
        .header(header::ACCEPT_LANGUAGE)
}

async fn authenticate(mut request: Request, next: Next) -> Response {
    if !request.headers().contains_key(header::AUTHORIZATION) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    request.extensions_mut().insert(User("ann".into()));
    next.run(request).await
}

fn order(key: &str) -> Request {
    (keyed(key).uri("/v1/carts/7/checkout?coupon=a%20b"))
        .header("authorization", "Bearer t0ken")
        .header("cookie", "t0ken")
        .header("accept-language", "fr")
        .with("two b00ks")
}

const ANSWER: &str = "7 coupon=a%20b ann fr two b00ks, unattended true";

impl Shop {
    fn base(&self) -> IdempotencyLayer {
        let user = Scope::user(|request| request.extensions.get().map(|User(name)| name.clone()));
        IdempotencyLayer::new(self.store.clone(), user).namespace("shop")
    }

    fn layer(&self) -> IdempotencyLayer {
        self.base().resumable().keep_request(keep())
    }

    fn routes(&self, layer: IdempotencyLayer) -> Router {
        let shop = self.clone();
        let checkout = async move |Path(cart): Path<u32>,
                                   RawQuery(query): RawQuery,
                                   Extension(User(user)): Extension<User>,
                                   headers: HeaderMap,
                                   steps: Steps,
                                   body: String| {
            shop.starts.start();
            steps
                .run("charge", async |_| Ok::<_, StepError>(shop.charges.start()))
                .await?;
            let then = *shop.then.lock();
            match then {
                Then::Fails => return Ok(StatusCode::BAD_GATEWAY.into_response()),
                Then::Hangs => std::future::pending().await,
                Then::Succeeds => sleep(SECOND).await,
            }
            let unattended = steps
                .run("order", async |step| Ok::<_, StepError>(step.unattended()))
                .await?;
            let (query, language) = (query.unwrap(), headers["accept-language"].to_str().unwrap());
            let answer =
                format!("{cart} {query} {user} {language} {body}, unattended {unattended}");
            Ok::<_, StepError>(([("vary", "user-agent")], answer).into_response())
        };
        let carts = Router::new().route("/carts/{id}/checkout", post(checkout));
        Router::new().nest("/v1", carts.route_layer(layer))
    }

    async fn send(&self, layer: &IdempotencyLayer, request: Request) -> Answer {
        let app = self
            .routes(layer.clone())
            .route_layer(from_fn(authenticate));
        Answer::read(app.oneshot(request).await.unwrap()).await
    }

    /// Leaves the key `k` charged and due, and has later attempts succeed.
    async fn half_done(layer: fn(&Self) -> IdempotencyLayer) -> Self {
        let shop = Self::default();
        let failure = shop.send(&layer(&shop), order("k")).await;
        assert_eq!(failure.status, 502);
        assert_eq!(failure.headers["idempotency-pending"], "true");
        *shop.then.lock() = Then::Succeeds;
        sleep(MINUTE).await;
        shop
    }

    async fn sweep_with(&self, layer: IdempotencyLayer) -> usize {
        layer
            .resumer(self.routes(layer.clone()))
            .run_once()
            .await
            .unwrap()
    }

    async fn sweep(&self) -> usize {
        self.sweep_with(self.layer()).await
    }

    async fn dump(&self) -> String {
        let mut dump = String::new();
        for (key, _) in self.store.scan(Scan::All, None, 100).await.unwrap().rows {
            let (row, entries) = self.store.read(&key).await.unwrap().unwrap();
            dump += &[row.head.to_vec(), entries.concat()]
                .concat()
                .escape_ascii()
                .to_string();
        }
        dump
    }

    async fn assert_can_still_finish(&self) {
        assert_eq!(
            entries(&self.store).await[0].record.state(),
            KeyState::Abandoned
        );
        sleep(HOUR).await;
        assert_eq!(self.sweep().await, 1);
        self.send(&self.layer(), order("k"))
            .await
            .assert_replay(ANSWER);
        assert_eq!(self.charges.count(), 1);
    }

    async fn assert_held(&self) {
        let starts = self.starts.count();
        sleep(2 * HOUR).await;
        assert_eq!(self.sweep().await, 0);
        (self.send(&self.layer(), order("k")).await).assert_error(500, "outcome_unknown");
        assert_eq!(self.starts.count(), starts);
    }
}
