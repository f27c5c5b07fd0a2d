use axum::{Router, routing::post};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tower::{Layer, ServiceExt};
use tower_idempotency::{MemoryStore, MetricLabel, job::Jobs};

use crate::{log::Log, support::*};

#[track_caller]
fn assert_exported(recorder: &PrometheusRecorder, lines: &[&str]) {
    let text = recorder.handle().render();
    for line in lines {
        assert!(
            text.contains(&format!("\nidempotency_{line}\n")),
            "no {line} in\n{text}"
        );
    }
}

#[tokio::test]
async fn labelled_counters_start_at_zero() {
    let (_log, _guard) = Log::capture();
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let _ = App::charging(
        layer()
            .label_metrics_by(MetricLabel::Namespace)
            .namespace("shop"),
    );
    let jobs = Jobs::new(MemoryStore::new(), "mail").label_metrics_by(MetricLabel::Namespace);
    jobs.run("k", "", async |_| Ok::<_, ()>(())).await.unwrap();
    assert_exported(
        &recorder,
        &[
            r#"requests_total{outcome="outcome_unknown"} 0"#,
            r#"store_errors_total{operation="step",kind="full"} 0"#,
            r#"requests_total{namespace="shop",outcome="unprotected"} 0"#,
            r#"leases_lost_total{namespace="shop"} 0"#,
            r#"requests_total{namespace="mail",outcome="executed"} 1"#,
        ],
    );
}

#[tokio::test]
async fn a_route_is_labelled_by_its_pattern_and_never_by_its_path() {
    let (_log, _guard) = Log::capture();
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let orders = Router::new().route("/orders/{id}", post(async || ()));
    let app = Router::new()
        .nest("/v1", orders)
        .layer(layer().label_metrics_by(MetricLabel::Route));
    for path in ["/v1/orders/secret1", "/v1/orders/secret2", "/secret3"] {
        app.clone()
            .oneshot(keyed(path).uri(path).with(""))
            .await
            .unwrap();
    }
    assert_exported(
        &recorder,
        &[
            r#"requests_total{route="/v1/orders/{id}",outcome="executed"} 2"#,
            r#"requests_total{route="/v1/orders/{id}",outcome="key_reused"} 0"#,
            r#"claims_in_progress{route="/v1/orders/{id}"} 0"#,
            r#"requests_total{route="other",outcome="executed"} 1"#,
        ],
    );
    assert!(!recorder.handle().render().contains("secret"));
}

#[tokio::test]
async fn a_namespace_for_each_tenant_does_not_make_labels_without_end() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let layer = layer().label_metrics_by(MetricLabel::Namespace);
    for tenant in 0..600 {
        layer.clone().namespace(&tenant.to_string()).layer(());
    }
    let text = recorder.handle().render();
    assert_eq!(text.matches("leases_lost_total{").count(), 501);
    assert_exported(&recorder, &[r#"leases_lost_total{namespace="other"} 0"#]);
}
