//! A real tonic client against a real tonic server.
#![cfg(feature = "grpc")]

mod bank;

use std::time::Duration;

use bank::{Bank, Charge, Client};
use futures_util::{StreamExt, stream};
use tonic::{
    Code, Request, Status,
    transport::{Endpoint, Server, server::TcpIncoming},
};
use tower::{BoxError, Layer, ServiceExt};
use tower_idempotency::{IdempotencyLayer, Keep, MemoryStore, Scope, Steps};

fn layer() -> IdempotencyLayer {
    IdempotencyLayer::new(MemoryStore::new(), Scope::ip())
}

fn listen() -> (TcpIncoming, Client) {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let endpoint = Endpoint::new(format!("http://{}", incoming.local_addr().unwrap())).unwrap();
    (
        incoming,
        Client(tonic::client::Grpc::new(endpoint.connect_lazy())),
    )
}

fn serve(layer: IdempotencyLayer) -> (Bank, Client) {
    let (bank, (incoming, client)) = (Bank::new(), listen());
    let server = Server::builder().add_service(layer.layer(bank.clone()));
    tokio::spawn(server.serve_with_incoming(incoming));
    (bank, client)
}

fn keyed<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request
        .metadata_mut()
        .insert("idempotency-key", key.parse().unwrap());
    request
}

fn charge(amount: u32) -> Charge {
    Charge {
        amount,
        ..Charge::default()
    }
}

fn failing(code: Code) -> Charge {
    Charge {
        fail_with: code.into(),
        ..charge(1)
    }
}

fn pausing() -> Charge {
    Charge {
        pause: true,
        ..charge(1)
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Status>, status: Code, code: &str) {
    let refusal = result.unwrap_err();
    assert_eq!(refusal.code(), status, "{refusal:?}");
    assert_eq!(refusal.metadata().get("idempotency-error").unwrap(), code);
    assert!(!refusal.message().is_empty());
}

#[tokio::test]
async fn message_and_metadata_replay_on_a_service_and_on_a_whole_server() {
    let (bank, (incoming, client)) = (Bank::new(), listen());
    let server = Server::builder().layer(layer()).add_service(bank.clone());
    tokio::spawn(server.serve_with_incoming(incoming));
    for (bank, client) in [(bank, client), serve(layer())] {
        for is_replay in [false, true] {
            let response = client.charge(keyed("k", charge(5))).await.unwrap();
            assert_eq!(response.get_ref().start, 1);
            assert_eq!(response.metadata().get("branch").unwrap(), "north");
            assert_eq!(
                response.metadata().contains_key("idempotency-replayed"),
                is_replay
            );
        }
        assert_eq!(bank.starts(), 1);
    }
}

#[tokio::test]
async fn a_handlers_error_replays_unless_it_releases_the_key() {
    for (code, release, runs) in [
        (Code::FailedPrecondition, false, 1),
        (Code::Unavailable, false, 1),
        (Code::Internal, false, 1),
        (Code::Unauthenticated, false, 1),
        (Code::ResourceExhausted, false, 1),
        (Code::ResourceExhausted, true, 2),
        (Code::Unavailable, true, 2),
    ] {
        let (bank, client) = serve(layer());
        let call = || {
            keyed(
                "k",
                Charge {
                    release,
                    ..failing(code)
                },
            )
        };
        client.charge(call()).await.unwrap_err();
        let retry = client.charge(call()).await.unwrap_err();
        assert_eq!((retry.code(), retry.details()), (code, &b"why"[..]));
        assert_eq!(
            (retry.message(), bank.starts()),
            (&*format!("refusé {runs}"), runs)
        );
    }
}

#[tokio::test]
async fn an_interceptors_refusal_releases_the_key() {
    for code in [Code::Unauthenticated, Code::ResourceExhausted] {
        let (bank, (incoming, client)) = (Bank::new(), listen());
        let check = move |call: Request<()>| match call.metadata().get("token") {
            Some(_) => Ok(call),
            None => Err(Status::new(code, "no token")),
        };
        let service = tonic::service::InterceptorLayer::new(check).layer(bank.clone());
        tokio::spawn(
            Server::builder()
                .add_service(layer().layer(service))
                .serve_with_incoming(incoming),
        );
        let refusal = client.charge(keyed("k", charge(1))).await.unwrap_err();
        assert_eq!(refusal.code(), code);
        let mut call = keyed("k", charge(1));
        call.metadata_mut().insert("token", 1.into());
        assert_eq!(client.charge(call).await.unwrap().get_ref().start, 1);
    }
}

#[tokio::test]
async fn a_table_tells_a_services_methods_apart_on_it_and_on_a_whole_server() {
    let table = || layer().require_key(true).exempt("/test.Bank/Batch");
    let (bank, (incoming, client)) = (Bank::new(), listen());
    tokio::spawn(
        Server::builder()
            .layer(table())
            .add_service(bank)
            .serve_with_incoming(incoming),
    );
    for client in [client, serve(table()).1] {
        let unkeyed = client.charge(Request::new(charge(1))).await;
        assert_refused(unkeyed, Code::InvalidArgument, "key_missing");
        client
            .batch(Request::new(stream::iter([charge(1)])))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_stand_in_replays_as_a_message() {
    let (bank, (incoming, client)) = (Bank::new(), listen());
    let shown_once = tower::util::MapResponseLayer::new(|mut response: http::Response<_>| {
        let later = prost::Message::encode_to_vec(&bank::Receipt { start: 99 });
        response
            .extensions_mut()
            .insert(tower_idempotency::ReplayAs::grpc_message(&later));
        response
    });
    let server = Server::builder()
        .layer(layer())
        .layer(shown_once)
        .add_service(bank);
    tokio::spawn(server.serve_with_incoming(incoming));
    for start in [1, 99] {
        let response = client.charge(keyed("k", charge(1))).await.unwrap();
        assert_eq!(response.get_ref().start, start);
    }
}

#[tokio::test]
async fn a_resumer_finishes_a_unary_call() {
    let (bank, (incoming, client)) = (Bank::new(), listen());
    let layer = layer().namespace("bank").keep_request(Keep::new());
    // A step in front of the bank, which only a resumer gets past.
    let inner = bank.clone();
    let service = layer.layer(tower::service_fn(move |request: http::Request<_>| {
        let (steps, bank): (Steps, _) =
            (request.extensions().get().cloned().unwrap(), inner.clone());
        async move {
            let step = steps.run("step", async |step| {
                step.unattended()
                    .then_some(())
                    .ok_or(BoxError::from("down"))
            });
            match step.await {
                Ok(()) => bank.oneshot(request).await,
                Err(_) => Ok(Status::unavailable("down").into_http()),
            }
        }
    }));
    let routes = tonic::service::Routes::from(
        axum::Router::new().route_service("/test.Bank/{*rest}", service),
    );
    let resumer = layer.resumer(routes.clone()).after(Duration::ZERO);
    tokio::spawn(
        Server::builder()
            .add_routes(routes)
            .serve_with_incoming(incoming),
    );

    let failure = client.charge(keyed("k", charge(5))).await.unwrap_err();
    assert_eq!(
        failure.metadata().get("idempotency-pending").unwrap(),
        "true"
    );
    assert_eq!((resumer.run_once().await.unwrap(), bank.starts()), (1, 1));
    let retry = client.charge(keyed("k", charge(5))).await.unwrap();
    assert!(retry.metadata().contains_key("idempotency-replayed"));
    assert_eq!((retry.get_ref().start, bank.starts()), (1, 1));
}

#[tokio::test]
async fn refusals_arrive_as_statuses() {
    let layer = layer().require_key(true).max_request_body(8);
    let (bank, client) = serve(layer.clone());
    let caller = client.clone();
    let first = tokio::spawn(async move {
        caller
            .charge(keyed(
                "k",
                Charge {
                    amount: 0,
                    ..pausing()
                },
            ))
            .await
    });
    bank.paused.notified().await;

    let busy = client
        .charge(keyed(
            "k",
            Charge {
                amount: 0,
                ..pausing()
            },
        ))
        .await;
    assert_refused(busy, Code::Aborted, "request_in_progress");
    let reused = client.charge(keyed("k", charge(2))).await;
    assert_refused(reused, Code::FailedPrecondition, "key_reused");
    let unkeyed = client.charge(Request::new(charge(1))).await;
    assert_refused(unkeyed, Code::InvalidArgument, "key_missing");
    let unclosed = client.charge(keyed("\"k", charge(1))).await;
    assert_refused(unclosed, Code::InvalidArgument, "key_invalid");
    let large = client.charge(keyed("large", charge(u32::MAX))).await;
    assert_refused(large, Code::ResourceExhausted, "request_too_large");

    bank.resume();
    first.await.unwrap().unwrap();
    layer.drain().await;
    let late = client.charge(keyed("late", charge(1))).await;
    assert_refused(late, Code::Unavailable, "overloaded");
    assert_eq!(bank.starts(), 1);
}

#[tokio::test]
async fn call_past_its_deadline_finishes_and_replays() {
    let (bank, client) = serve(layer().wait_for(Duration::from_secs(60)));
    // Connects first, so that the deadline is spent in the handler.
    client.charge(keyed("warm-up", charge(1))).await.unwrap();
    let mut hurried = keyed("k", pausing());
    hurried.set_timeout(Duration::from_millis(300));
    assert_eq!(
        client.charge(hurried).await.unwrap_err().code(),
        Code::Cancelled
    );
    bank.resume();
    assert_eq!(
        client
            .charge(keyed("k", pausing()))
            .await
            .unwrap()
            .get_ref()
            .start,
        2
    );
    assert_eq!(bank.starts(), 2);
}

#[tokio::test]
async fn streams_that_end_replay_with_the_status_in_their_trailers() {
    let (bank, client) = serve(layer());
    for _ in 0..2 {
        let call = keyed("k", stream::iter([charge(1), charge(2)]));
        let received: Vec<_> = client
            .batch(call)
            .await
            .unwrap()
            .into_inner()
            .collect()
            .await;
        let received: Vec<_> = (received.into_iter())
            .map(|item| {
                item.map(|receipt| receipt.start)
                    .map_err(|status| status.code())
            })
            .collect();
        assert_eq!(received, [Ok(1), Ok(1), Err(Code::ResourceExhausted)]);
    }
    assert_eq!(bank.starts(), 1);
}

#[tokio::test]
async fn stream_left_open_works_without_a_key_and_is_refused_with_one() {
    let (bank, client) = serve(layer());
    let open = || stream::iter([charge(1)]).chain(stream::pending());
    let mut receipts = client
        .batch(Request::new(open()))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(receipts.message().await.unwrap().unwrap().start, 1);

    let refusal = client.batch(keyed("k", open())).await;
    assert_refused(refusal, Code::InvalidArgument, "request_unreadable");
    assert_eq!(bank.starts(), 1);
}
