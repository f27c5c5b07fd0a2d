//! Work that is half done, or that a shutdown cuts short.

use tokio::time::sleep;

use crate::{log::Log, support::*};

/// Begins a step, unless its key says otherwise, and fails.
fn half_done(layer: tower_idempotency::IdempotencyLayer) -> App {
    App::new(layer, async |_, mut request| {
        let steps: tower_idempotency::Steps = request.extensions_mut().remove().unwrap();
        if request.headers()["idempotency-key"] != "no step" {
            steps
                .run("charge", async |_| Ok::<_, tower::BoxError>(()))
                .await
                .unwrap();
        }
        http::StatusCode::BAD_GATEWAY
    })
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn unfinished_work_shows_in_gauges_and_after_ten_minutes_in_the_log() {
    let (log, _guard) = Log::capture();
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let store = tower_idempotency::MemoryStore::new();
    let process = || {
        half_done(
            tower_idempotency::IdempotencyLayer::new(
                store.clone(),
                tower_idempotency::Scope::global(),
            )
            .resumable(),
        )
    };
    for key in ["a", "b", "no step"] {
        process().send(keyed(key).with("")).await;
    }

    // This one gets no request.
    let _next_process = process();
    sleep(301 * SECOND).await;
    let text = recorder.handle().render();
    assert!(
        text.contains("idempotency_unfinished_records 2\n"),
        "{text}"
    );
    assert!(
        text.contains("idempotency_oldest_unfinished_seconds 300"),
        "{text}"
    );
    assert!(!log.text().contains("ten minutes"));
    sleep(400 * SECOND).await;
    log.assert_line_with(&["WARN", "ten minutes", "unfinished=2"]);
}

#[tokio::test(start_paused = true)]
async fn resumer_behind_authentication_says_what_is_wrong() {
    let (log, _guard) = Log::capture();
    let layer = layer()
        .namespace("shop")
        .keep_request(tower_idempotency::Keep::new());
    half_done(layer.clone()).send(payment()).await;
    sleep(60 * SECOND).await;
    let guarded = axum::Router::new().fallback(async || http::StatusCode::UNAUTHORIZED);
    layer.resumer(guarded).run_once().await.unwrap();
    log.assert_line_with(&["ERROR", "key=\"k\"", "without their authentication"]);
}

#[tokio::test(start_paused = true)]
async fn a_drain_logs_what_it_waits_for() {
    let (log, _guard) = Log::capture();
    let layer = layer();
    App::slow(layer.clone(), 7 * SECOND).begin(payment()).await;
    layer.drain().await;
    log.assert_line_with(&["INFO", r#"draining: 1 in flight; 1 running: ["k"]"#]);
    log.assert_line_with(&["WARN", "still draining", r#"["k"]"#]);
}

#[test]
fn a_runtime_that_ends_logs_each_handler_and_write_that_it_drops() {
    let (log, _guard) = Log::capture();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let store = FaultyStore::default();
        let (slow, quick) = (
            App::slow(store.layer(), SECOND),
            App::charging(store.layer()),
        );
        quick.send(keyed("done").with("")).await;
        slow.begin(keyed("running").with("")).await;
        slow.begin(keyed("left").with("")).await.abort();
        store.set(Operation::Complete, Fault::Stall);
        quick.begin(keyed("unstored").with("")).await;
    });
    assert!(!log.text().contains("ERROR"));
    drop(runtime);
    for key in ["key=\"running\"", "key=\"left\""] {
        log.assert_line_with(&["ERROR", "dropped a running handler", "drain", key]);
    }
    log.assert_line_with(&["ERROR", "dropped a write", "key=\"unstored\""]);
    assert_eq!(log.text().matches("ERROR").count(), 3);
}
