//! Finishing a request whose client never comes back.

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

#[tokio::test(start_paused = true)]
async fn whole_request_arrives_and_the_late_retry_replays_from_a_clone_or_a_table() {
    let from_table = |shop: &Shop| {
        shop.base().route("/v1/carts/{id}/checkout", |it| {
            it.resumable().keep_request(keep())
        })
    };
    for layer in [Shop::layer, from_table] {
        let shop = Shop::half_done(layer).await;
        assert_eq!(shop.sweep_with(layer(&shop)).await, 1);
        let mut retry = order("k");
        retry.headers_mut().insert("user-agent", 1.into());
        shop.send(&layer(&shop), retry).await.assert_replay(ANSWER);
        assert_eq!((shop.starts.count(), shop.charges.count()), (2, 1));
        sleep(HOUR).await;
        assert_eq!(shop.sweep_with(layer(&shop)).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn request_holds_no_credential_and_goes_when_the_record_ends() {
    for ending in ["resumed", "retried", "resolved", "erased"] {
        let shop = Shop::half_done(Shop::layer).await;
        let dump = shop.dump().await;
        assert!(dump.contains("b00ks") && !dump.contains("t0ken"), "{dump}");
        let entry = entries(&shop.store).await.remove(0);
        match ending {
            "resumed" => assert_eq!(shop.sweep().await, 1),
            "retried" => assert_eq!(
                shop.send(&shop.base().resumable(), order("k")).await.status,
                200
            ),
            "resolved" => {
                let answer = http::Response::new("by hand");
                assert!(
                    tower_idempotency::resolve(&shop.store, &entry, answer)
                        .await
                        .unwrap()
                );
            }
            _ => assert!(shop.store.erase(&entry.key.storage_key()).await.unwrap()),
        }
        // The response repeats the body, but not the URI.
        assert!(!shop.dump().await.contains("/v1/carts/7"), "{ending}");
        let steps = StoredStep::from_entry(&entries(&shop.store).await[0]).unwrap();
        let expected = match ending {
            "erased" => 0,
            "resolved" => 1,
            _ => 2,
        };
        assert_eq!(steps.len(), expected, "{ending}");
    }
}

#[tokio::test(start_paused = true)]
async fn key_is_left_to_its_client_at_first_and_later_tries_back_off() {
    let shop = Shop::default();
    shop.send(&shop.layer(), order("k")).await;
    let mut tried_at = Vec::new();
    for minute in 0..200 {
        if shop.sweep().await == 1 {
            tried_at.push(minute);
        }
        sleep(MINUTE).await;
    }
    assert_eq!(tried_at, [1, 3, 7, 15, 31, 63, 123, 183]);
}

#[tokio::test(start_paused = true)]
async fn key_that_began_no_step_is_not_resumed_and_can_be_released() {
    for (status, records) in [
        (StatusCode::BAD_GATEWAY, 1),
        (StatusCode::TOO_MANY_REQUESTS, 0),
    ] {
        let shop = Shop::default();
        let layer = shop.layer().scope(Scope::global());
        let app = App::new(layer.clone(), move |_, _| async move { status });
        assert!(
            !app.send(payment())
                .await
                .headers
                .contains_key("idempotency-pending")
        );
        sleep(2 * MINUTE).await;
        assert_eq!(
            layer.resumer(app.router.clone()).run_once().await.unwrap(),
            0
        );
        assert_eq!(entries(&shop.store).await.len(), records);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_that_races_two_resumers_runs_once() {
    for delay in [Duration::ZERO, SECOND / 2] {
        let shop = Shop::half_done(Shop::layer).await;
        let retry = async {
            sleep(delay).await;
            shop.send(&shop.layer().wait_for(MINUTE), order("k")).await
        };
        let (_, answer, _) = tokio::join!(shop.sweep(), retry, shop.sweep());
        assert_eq!((answer.status.as_u16(), shop.starts.count()), (200, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn deploy_that_cannot_run_the_request_stores_nothing() {
    let deploys: [fn(&Shop) -> Router; _] = [
        |_| Router::new(),
        |shop| {
            shop.routes(
                shop.base()
                    .keep_request(Keep::new().extension::<u8>("user")),
            )
        },
        |shop| shop.routes(shop.base().keep_request(Keep::new())),
        |shop| shop.routes(shop.base().resumable()),
        |shop| shop.routes(shop.layer().namespace("other")),
        |shop| shop.routes(shop.layer()).route_layer(from_fn(authenticate)),
    ];
    for deploy in deploys {
        let shop = Shop::half_done(Shop::layer).await;
        for _ in 0..12 {
            assert_eq!(
                shop.layer()
                    .resumer(deploy(&shop))
                    .run_once()
                    .await
                    .unwrap(),
                1
            );
            sleep(HOUR).await;
        }
        assert_eq!(shop.starts.count(), 1);
        shop.assert_can_still_finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn retry_gives_an_earlier_record_its_request() {
    let shop = Shop::default();
    let before = shop.send(&shop.base().resumable(), order("k")).await;
    assert!(!before.headers.contains_key("idempotency-pending"));
    let after = shop.send(&shop.layer(), order("k")).await;
    assert_eq!(after.headers["idempotency-pending"], "true");
    *shop.then.lock() = Then::Succeeds;
    shop.assert_can_still_finish().await;
}

#[tokio::test(start_paused = true)]
async fn service_that_does_not_get_ready_holds_no_key() {
    #[derive(Clone)]
    struct Closed;

    impl<R> tower::Service<R> for Closed {
        type Response = Response;
        type Error = ();
        type Future = std::future::Pending<Result<Response, ()>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ()>> {
            Poll::Ready(Err(()))
        }

        fn call(&mut self, _: R) -> Self::Future {
            std::future::pending()
        }
    }

    let shop = Shop::half_done(Shop::layer).await;
    assert_eq!(shop.layer().resumer(Closed).run_once().await.unwrap(), 1);
    shop.assert_can_still_finish().await;
}

#[tokio::test(start_paused = true)]
async fn route_without_the_layer_holds_the_key_after_one_try() {
    for handler in [post(async || "ran"), post(std::future::pending::<()>)] {
        let shop = Shop::half_done(Shop::layer).await;
        let bare = Router::new().route("/v1/carts/{id}/checkout", handler);
        assert_eq!(shop.layer().resumer(bare).run_once().await.unwrap(), 1);
        shop.assert_held().await;
    }
}

#[tokio::test(start_paused = true)]
async fn request_that_kills_its_process_is_held_after_five_tries() {
    let shop = Shop::half_done(Shop::layer).await;
    *shop.then.lock() = Then::Hangs;
    for _ in 0..8 {
        // Its try never ends, and its attempt is dropped.
        let sweep = shop.sweep_with(shop.layer().max_run_time(MINUTE));
        let _killed = tokio::time::timeout(SECOND, sweep).await;
        sleep(2 * HOUR).await;
    }
    assert_eq!(shop.starts.count(), 1 + 5);
    shop.assert_held().await;
}

#[tokio::test(start_paused = true)]
async fn request_that_kills_its_process_gets_no_other_held() {
    let (shop, killed) = (Shop::default(), Arc::new(tokio::sync::Notify::new()));
    let process = || {
        let layer = shop.layer().scope(Scope::global()).max_run_time(MINUTE);
        let killed = Arc::clone(&killed);
        let app = App::new(layer.clone(), move |_, mut request| {
            let (steps, killed): (Steps, _) =
                (request.extensions_mut().remove().unwrap(), killed.clone());
            let is_poison = request.uri() == "/poison";
            async move {
                let step = steps.run("step", async |step| {
                    step.unattended()
                        .then_some(())
                        .ok_or(tower::BoxError::from("down"))?;
                    if is_poison {
                        killed.notify_waiters();
                    }
                    // So an attempt that outlives its killed try does not finish.
                    tokio::select! {
                        () = sleep(SECOND), if !is_poison => Ok(()),
                        () = killed.notified() => Err(tower::BoxError::from("killed")),
                    }
                });
                step.await.map_err(|_| StatusCode::BAD_GATEWAY)
            }
        });
        (layer.resumer(app.router.clone()), app)
    };
    let request = |path: &str| keyed(path).uri(path).with("");
    let paths = ["/a", "/b", "/poison", "/c", "/d"];
    for path in paths {
        process().1.send(request(path)).await;
    }
    for _ in 0..8 {
        sleep(HOUR).await;
        let (resumer, _) = process();
        tokio::select! { biased;
            () = async { killed.notified().await; sleep(SECOND / 10).await } => killed.notify_waiters(),
            _ = resumer.run_once() => {}
        }
    }
    for path in paths {
        let answer = process().1.send(request(path)).await;
        assert_eq!(answer.is_replay(), path != "/poison", "{path}: {answer:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn overdue_request_that_is_not_undone_is_held_after_ten_tries() {
    let shop = Shop::half_done(Shop::layer).await;
    sleep(24 * HOUR).await;
    for _ in 0..12 {
        shop.sweep().await;
        sleep(HOUR).await;
    }
    assert_eq!(shop.starts.count(), 1 + 10);
    shop.assert_held().await;
}

#[tokio::test(start_paused = true)]
async fn running_resumer_finishes_keys_beside_a_hung_one_until_the_drain() {
    let shop = Shop::half_done(Shop::layer).await;
    *shop.then.lock() = Then::Hangs;
    let layer = shop.layer();
    let resumer = tokio::spawn(layer.resumer(shop.routes(layer.clone())).run());
    sleep(SECOND).await;
    *shop.then.lock() = Then::Fails;
    shop.send(&layer, order("second")).await;
    *shop.then.lock() = Then::Succeeds;
    sleep(3 * MINUTE).await;
    shop.send(&layer, order("second"))
        .await
        .assert_replay(ANSWER);
    layer.drain().await;
    tokio::time::timeout(SECOND, resumer)
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn another_service_on_the_store_leaves_the_record_alone() {
    let shop = Shop::half_done(Shop::layer).await;
    assert_eq!(shop.sweep_with(shop.layer().namespace("other")).await, 0);
    shop.assert_can_still_finish().await;
}

#[cfg(feature = "encryption")]
#[tokio::test(start_paused = true)]
async fn encrypting_layer_hides_the_request_and_never_resumes_one_in_clear() {
    let encrypting = |shop: &Shop| {
        shop.layer()
            .encrypt(tower_idempotency::Keyring::new([7; 32]))
    };
    let shop = Shop::half_done(encrypting).await;
    assert!(!shop.dump().await.contains("b00ks"));
    shop.sweep_with(encrypting(&shop)).await;
    shop.send(&encrypting(&shop), order("k"))
        .await
        .assert_replay(ANSWER);

    let shop = Shop::half_done(Shop::layer).await;
    shop.sweep_with(encrypting(&shop)).await;
    sleep(HOUR).await;
    let from_another_clone = shop.layer().resumer(shop.routes(encrypting(&shop)));
    assert_eq!(from_another_clone.run_once().await.unwrap(), 1);
    assert_eq!(shop.starts.count(), 1);
    // Its client's own retry replaces it.
    *shop.then.lock() = Then::Fails;
    shop.send(&encrypting(&shop), order("k")).await;
    assert!(!shop.dump().await.contains("b00ks"));
    *shop.then.lock() = Then::Succeeds;
    sleep(HOUR).await;
    shop.sweep_with(encrypting(&shop)).await;
    shop.send(&encrypting(&shop), order("k"))
        .await
        .assert_replay(ANSWER);
}

#[tokio::test]
async fn body_over_two_mebibytes_is_refused() {
    let shop = Shop::default();
    let large = order("k").map(|_| vec![b'x'; (2 << 20) + 1].into());
    let answer = shop
        .send(&shop.layer().max_request_body(usize::MAX), large)
        .await;
    answer.assert_error(413, "request_too_large");
}

#[test]
fn credentials_and_a_missing_namespace_are_refused_at_set_up() {
    let by_token = || FingerprintRules::new().header(header::AUTHORIZATION);
    let named = || layer().namespace("");
    assert!(catch_unwind(|| drop(named().keep_request(Keep::new()))).is_ok());
    assert!(catch_unwind(|| drop(layer().keep_request(Keep::new()))).is_err());
    assert!(catch_unwind(|| drop(Keep::new().header(header::COOKIE))).is_err());
    assert!(
        catch_unwind(|| drop(named().fingerprint(by_token()).keep_request(Keep::new()))).is_err()
    );
    assert!(
        catch_unwind(|| drop(named().keep_request(Keep::new()).fingerprint(by_token()))).is_err()
    );
    assert!(catch_unwind(|| drop(named().resumer(Router::new()))).is_err());
}
