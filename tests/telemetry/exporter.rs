use tokio::time::sleep;

use crate::{log::Log, support::*};

#[tokio::test(start_paused = true)]
async fn gauges_count_what_is_queued_before_anything_has_failed() {
    let (_log, _guard) = Log::capture();
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let gauge = |name: &str| -> usize {
        let (text, name) = (recorder.handle().render(), format!("idempotency_{name} "));
        let value = text.lines().find_map(|line| line.strip_prefix(&name));
        value.unwrap().parse().unwrap()
    };
    let gauges = || {
        let queued = |operation| gauge(&format!("queued_store_calls{{operation=\"{operation}\"}}"));
        [
            queued("claim"),
            queued("complete"),
            gauge("pending_completions"),
            gauge("buffered_request_bytes"),
        ]
    };

    let send_while_slow = async |operation| {
        let store = FaultyStore::default();
        store.set(operation, Fault::Delay(SECOND / 5));
        let app = App::slow(store.layer(), SECOND);
        let requests = (0..100).map(|key| app.send(keyed(&key.to_string()).with(vec![0; 5000])));
        futures_util::future::join_all(requests).await;
    };
    tokio::join!(send_while_slow(Operation::Claim), async {
        settle_down().await;
        assert_eq!(gauges(), [36, 0, 0, 500_000]);
    });
    tokio::join!(send_while_slow(Operation::Complete), async {
        sleep(SECOND + SECOND / 10).await;
        let [claims, completions, pending, bytes] = gauges();
        assert!(completions > 0);
        assert_eq!([claims, pending, bytes], [0, completions, 500_000]);
    });
    assert_eq!(gauges(), [0; 4]);
}

#[tokio::test(start_paused = true)]
async fn prometheus_shows_outcomes_store_calls_and_claims_with_bounded_labels() {
    use tower_idempotency::OnAbandoned;

    let (_log, _guard) = Log::capture();
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let assert_exported = |lines: &[&str]| {
        let text = recorder.handle().render();
        for line in lines {
            let line = format!("idempotency_{line}");
            assert!(
                text.lines().any(|exported| exported == line),
                "no {line} in\n{text}"
            );
        }
        assert!(!text.contains("key-1"));
    };
    let request = || keyed("key-1").with("");

    let store = FaultyStore::default();
    let owner = App::slow(store.layer(), 40 * SECOND);
    let refusing = App::charging(store.other_process());
    let rerunning = App::charging(store.other_process().on_abandoned(OnAbandoned::Rerun));
    let first = owner.begin(request()).await;
    assert_exported(&["claims_in_progress 1", "leases_lost_total 0"]);

    store.cut_off();
    owner.send(keyed("key-2").with("")).await;
    first.await.unwrap();
    assert_exported(&[
        "claims_in_progress 0",
        "pending_completions 1",
        "pending_releases 1",
        r#"store_errors_total{operation="claim",kind="unavailable"} 1"#,
        r#"requests_total{outcome="store_unavailable"} 1"#,
    ]);

    refusing.send(request()).await;
    rerunning.send(request()).await;
    refusing.send(request()).await;
    store.heal();
    sleep(2 * SECOND).await;
    assert_exported(&[
        "pending_completions 0",
        "pending_releases 0",
        "abandoned_claims_total 2",
        "leases_lost_total 1",
        r#"requests_total{outcome="executed"} 2"#,
        r#"requests_total{outcome="outcome_unknown"} 1"#,
        r#"requests_total{outcome="replayed"} 1"#,
        r#"store_duration_seconds_count{operation="claim"} 5"#,
    ]);
}
