//! The time that a layer adds to the bare route, on the memory store.

use std::{
    convert::{Infallible, identity},
    time::Instant,
};

use axum::{body::Bytes, extract::Request, response::Response};
use http_body_util::BodyExt;
use tower::{Layer, Service, ServiceBuilder};
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};

use crate::{
    contender::{Contender, DAY, Expect, Kind},
    rounds::interleaved,
    runtime::Runtime,
    workload::{fresh_keys, payment, route},
};

const REQUESTS: u64 = 20_000;

/// One task on a current-thread runtime, where no contender pays for waking another thread.
pub async fn compare() {
    let kinds = [
        Kind::Bare,
        Kind::Ours,
        Kind::Idempotent,
        Kind::AxumIdempotent,
    ];
    let [bare, layered @ ..] = interleaved(21, kinds, async |&kind| {
        let round = async move {
            let contender = Contender::in_memory(kind, DAY).await;
            let keys = fresh_keys(REQUESTS);
            let first = contender.time(keys.clone(), 1, Expect::First).await;
            [first, contender.time(keys, 1, Expect::Replay).await]
        };
        Runtime::CurrentThread.run(round).await
    })
    .await;
    for (figure, path) in ["First request", "Replay"].into_iter().enumerate() {
        let [ours, peer, unlocked] = layered.map(|times| times[figure] - bare[figure]);
        println!(
            "{path}: bare {:.2} µs; added: ours {ours:.2}, idempotent {peer:.2}, \
             axum-idempotent {unlocked:.2}; {:.2}x the peer",
            bare[figure],
            ours / peer,
        );
    }
    pass_through().await;
}

#[derive(Clone, Copy)]
enum Mounting {
    Bare,
    Around,
    IdleAround,
    RouterLayer,
    IdleRouterLayer,
}

/// axum boxes any body that is not its own, and any layer. So a layer that only changes the body
/// types is measured too.
async fn pass_through() {
    use Mounting::*;
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::global());
    let idle = ServiceBuilder::new()
        .map_request(|request: Request| request.map(|body| body.map_err(identity)))
        .map_response(|response: Response| response.map(|body| body.map_err(identity)));
    let bare = || route().with_state::<()>(());
    let cases = [Bare, Around, IdleAround, RouterLayer, IdleRouterLayer];
    let [[bare], layered @ ..] = interleaved(201, cases, async |mounting| {
        [match mounting {
            Bare => time_unkeyed(bare()).await,
            Around => time_unkeyed(layer.layer(bare())).await,
            IdleAround => time_unkeyed(idle.service(bare())).await,
            RouterLayer => time_unkeyed(route().layer(layer.clone()).with_state(())).await,
            IdleRouterLayer => time_unkeyed(route().layer(idle.clone()).with_state(())).await,
        }]
    })
    .await;
    let [around, idle_around, mounted, idle_mounted] =
        layered.map(|[time]| (time / bare - 1.0) * 100.0);
    println!(
        "Pass through: bare {bare:.2} µs; around the router {around:+.1}% (an idle layer \
         {idle_around:+.1}%); through Router::layer {mounted:+.1}% (an idle layer {idle_mounted:+.1}%)"
    );
}

async fn time_unkeyed<B: axum::body::HttpBody<Data = Bytes>>(
    mut service: impl Service<Request, Response = Response<B>, Error = Infallible>,
) -> f64 {
    const REQUESTS: u32 = 2_000;
    let started = Instant::now();
    for _ in 0..REQUESTS {
        let response = service.call(payment(None)).await.unwrap();
        assert_eq!(response.status(), 201);
        assert!(response.into_body().collect().await.is_ok());
    }
    started.elapsed().as_secs_f64() * 1e6 / f64::from(REQUESTS)
}
