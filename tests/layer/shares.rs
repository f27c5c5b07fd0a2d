//! One caller's share of the requests in progress, and of the memory store.

use axum::extract::Request;
use http::StatusCode;
use tokio::time::sleep;
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};

use crate::support::*;

const SHARE: usize = 32 << 10;

fn layer_on(store: &MemoryStore) -> IdempotencyLayer {
    let user = Scope::user(|request| Some(request.headers.get("user")?.to_str().ok()?.to_owned()));
    IdempotencyLayer::new(store.clone(), user)
}

fn from(user: &str, key: impl ToString) -> Request {
    keyed(&key.to_string()).header("user", user).with("pay")
}

/// Answers 401, which releases the key, unless the key starts with `paid`.
fn guarded(layer: IdempotencyLayer) -> App {
    App::new(layer, async |_, request: Request| {
        let key = request.headers()["idempotency-key"].as_bytes();
        match key.starts_with(b"paid") {
            true => StatusCode::CREATED,
            false => StatusCode::UNAUTHORIZED,
        }
    })
}

/// Sends the user's keys 0, 1, 2… until one is refused, and returns that key.
async fn first_refused(app: &App, user: &str) -> usize {
    for key in 0..10_000 {
        let answer = app.send(from(user, key)).await;
        if answer.status == 503 {
            answer.assert_error(503, "store_unavailable");
            return key;
        }
    }
    panic!("nothing was refused");
}

#[tokio::test(start_paused = true)]
async fn a_caller_at_its_share_of_requests_is_refused_and_takes_nobody_elses() {
    let layer = layer_on(&MemoryStore::new()).max_in_flight(3);
    let app = App::slow(layer.max_in_flight_per_caller(2), 10 * SECOND);
    app.begin(from("ann", "a")).await;
    app.begin(from("ann", "b")).await.abort();
    for key in 0..100 {
        (app.send(from("ann", key)).await).assert_error(503, "overloaded");
    }
    app.send(from("bob", "a")).await.assert_fresh("charge 3");
    app.send(from("ann", 0)).await.assert_fresh("charge 4");
}

#[tokio::test(start_paused = true)]
async fn by_default_a_user_whose_clients_leave_gets_half_of_the_requests_in_progress() {
    let layer = layer_on(&MemoryStore::new()).max_in_flight(10);
    let more = layer
        .clone()
        .max_in_flight_per_caller(8)
        .max_in_flight(10)
        .namespace("more");
    let everyone = layer.clone().scope(Scope::global());
    for (layer, share) in [(layer, 5), (more, 8), (everyone, 10)] {
        let app = App::slow(layer, 10 * SECOND);
        for key in 0..20 {
            app.begin(from("ann", key)).await.abort();
        }
        assert_eq!(app.starts(), share);
        assert_eq!(app.send(from("bob", "b")).await.status == 201, share < 10);
        sleep(11 * SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn duplicates_count_against_their_caller_while_they_wait() {
    let layer = layer_on(&MemoryStore::new()).wait_for(60 * SECOND);
    let app = App::slow(layer.max_in_flight_per_caller(3), 10 * SECOND);
    app.begin(from("ann", "a")).await;
    let stays = app.begin(from("ann", "a")).await;
    let leaves = app.begin(from("ann", "a")).await;
    (app.send(from("ann", "b")).await).assert_error(503, "overloaded");
    leaves.abort();
    settle_down().await;
    app.send(from("ann", "b")).await.assert_fresh("charge 2");
    stays.await.unwrap().assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_for_the_whole_limit_gives_the_callers_share_back() {
    let layer = layer_on(&MemoryStore::new()).max_in_flight(1);
    let app = App::slow(layer.max_in_flight_per_caller(1), 10 * SECOND);
    let first = app.begin(from("ann", "a")).await;
    (app.send(from("bob", "a")).await).assert_error(503, "overloaded");
    first.await.unwrap();
    app.send(from("bob", "a")).await.assert_fresh("charge 2");
}

#[tokio::test(start_paused = true)]
async fn routes_have_one_count_of_a_callers_requests_unless_they_start_their_own() {
    let shared = layer_on(&MemoryStore::new()).max_in_flight_per_caller(1);
    let busy = App::slow(shared.clone(), 10 * SECOND);
    busy.begin(from("ann", "a")).await;
    let other = App::charging(shared.clone().namespace("refunds"));
    (other.send(from("ann", "b")).await).assert_error(503, "overloaded");
    let own = App::charging(shared.max_in_flight_per_caller(1));
    own.send(from("ann", "b")).await.assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn a_caller_at_its_share_of_memory_gets_only_replays_until_its_records_expire() {
    let store = MemoryStore::new().max_bytes(3 * SHARE);
    let store = store.max_bytes_per_caller(SHARE);
    let page = "x".repeat(1000);
    let body = page.clone();
    let layer = layer_on(&store).ttl(60 * SECOND);
    let app = App::new(layer, move |_, _| std::future::ready(body.clone()));

    let refused = first_refused(&app, "ann").await;
    assert!((SHARE..SHARE + 2000).contains(&store.used_bytes()));
    assert_eq!(app.starts(), refused);
    sleep(30 * SECOND).await;
    assert_eq!(first_refused(&app, "ann").await, refused);
    assert_eq!(app.starts(), refused, "every record is still there");
    assert_eq!(first_refused(&app, "bob").await, refused);

    sleep(32 * SECOND).await;
    app.send(from("ann", refused)).await.assert_fresh(&page);
}

#[tokio::test(start_paused = true)]
async fn released_keys_count_against_their_caller_and_are_dropped_soon_after_a_refusal() {
    let store = MemoryStore::new().max_bytes_per_caller(SHARE);
    let app = guarded(layer_on(&store));
    assert_eq!(app.send(from("ann", "paid")).await.status, 201);
    assert_eq!(app.send(from("bob", 0)).await.status, 401);
    let kept = store.used_bytes();

    first_refused(&app, "ann").await;
    assert!(store.used_bytes() < SHARE + 2000);
    sleep(2 * SECOND).await;
    assert_eq!(store.used_bytes(), kept, "only ann's markers have gone");
    assert!(app.send(from("ann", "paid")).await.is_replay());
    assert_eq!(app.send(from("ann", "paid again")).await.status, 201);
}

#[tokio::test(start_paused = true)]
async fn released_keys_never_cost_a_new_key_its_room_or_a_record_its_life() {
    let store = MemoryStore::new().max_bytes(SHARE);
    let app = guarded(layer_on(&store));
    for round in 0..20 {
        for key in 0..200 {
            let answer = app.send(from("ann", format!("{round} {key}"))).await;
            assert_eq!(answer.status, 401);
        }
        let answer = app.send(from("bob", format!("paid {round}"))).await;
        assert_eq!(answer.status, 201);
        assert!(store.used_bytes() < SHARE + 1000);
    }
    let entries = entries(&store).await;
    assert_eq!(entries.len(), 20);
    assert!(entries.iter().all(|entry| entry.route.is_some()));
}
