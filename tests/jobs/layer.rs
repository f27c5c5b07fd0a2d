use std::task::{Context, Poll};

use futures_util::FutureExt;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_idempotency::job::{Job, JobLayer};

use crate::{support::SECOND, *};

struct Message {
    id: &'static str,
    job: Option<Job>,
}

fn message(id: &'static str) -> Message {
    Message { id, job: None }
}

fn layer() -> JobLayer<Message> {
    jobs().layer(|message: &Message| (message.id, b"payload"))
}

#[tokio::test]
async fn a_service_is_called_once_for_each_key_and_keeps_its_response_type() {
    let starts = Starts::default();
    let service = layer().layer(service_fn(move |_| {
        std::future::ready(Ok::<_, ()>(starts.start()))
    }));
    for (id, response) in [("a", 1), ("b", 2), ("a", 1)] {
        assert_eq!(
            service.clone().oneshot(message(id)).await.unwrap(),
            response
        );
    }
    let refusal = service.oneshot(message("")).await.unwrap_err();
    assert_eq!(refusal.code(), Some(ErrorCode::KeyInvalid));
}

#[tokio::test(start_paused = true)]
async fn the_inner_services_back_pressure_holds_and_a_replay_gives_its_place_back() {
    let slow = |_| tokio::time::sleep(SECOND).map(Ok::<_, ()>);
    let mut service = ServiceBuilder::new()
        .layer(layer())
        .concurrency_limit(1)
        .service_fn(slow);
    for _first_then_replay in 0..2 {
        let call = service.ready().await.unwrap().call(message("a"));
        assert!(service.ready().now_or_never().is_none());
        call.await.unwrap();
        assert!(service.ready().now_or_never().is_some());
    }
}

#[tokio::test]
async fn the_inner_services_failure_to_get_ready_is_the_layers() {
    #[derive(Clone)]
    struct Broken;

    impl Service<Message> for Broken {
        type Response = ();
        type Error = &'static str;
        type Future = std::future::Pending<Result<(), &'static str>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
            Poll::Ready(Err("closed"))
        }

        fn call(&mut self, _: Message) -> Self::Future {
            unreachable!("it is never ready")
        }
    }

    let error = layer().layer(Broken).oneshot(message("a")).await;
    assert!(matches!(error, Err(JobError::Job("closed"))));
}

#[tokio::test]
async fn a_service_can_be_passed_its_job() {
    let layer = layer().pass_job(|message, job| message.job = Some(job));
    let key = async |message: Message| Ok::<_, ()>(message.job.unwrap().key().to_owned());
    assert_eq!(
        layer
            .layer(service_fn(key))
            .oneshot(message("a"))
            .await
            .unwrap(),
        "a"
    );
}
