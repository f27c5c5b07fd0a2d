use tokio::time::sleep;
use tower_idempotency::Scope;

use crate::{log::Log, support::*};

#[tokio::test(start_paused = true)]
async fn each_keyed_request_has_a_span_with_its_outcome_even_after_its_client_left() {
    let (log, _guard) = Log::capture();
    let layer = layer().scope(Scope::user(|_| Some("secret-user".into())));
    let app = App::new(layer, async |_, _| {
        sleep(SECOND).await;
        tracing::info!("charged");
        "secret-response"
    });
    let request = || keyed("k1").with("secret-request");
    app.begin(request()).await.abort();
    app.send(request()).await;
    sleep(2 * SECOND).await;
    app.send(request()).await;
    app.send(keyed("k1").with("other")).await;

    log.assert_line_with(&["idempotency{key=\"k1\" attempt=1}", "charged"]);
    for outcome in ["executed", "request_in_progress", "replayed", "key_reused"] {
        log.assert_line_with(&["key=\"k1\"", &format!("outcome=\"{outcome}\"")]);
    }
    assert!(!log.text().contains("secret"));
}

#[tokio::test]
async fn a_job_has_a_span_with_its_key_escaped_and_nothing_of_its_message() {
    let (log, _guard) = Log::capture();
    let jobs = tower_idempotency::job::Jobs::new(tower_idempotency::MemoryStore::new(), "orders");
    for result in [Err("secret"), Ok("secret".to_owned()), Err("secret")] {
        let job = async |_| {
            tracing::info!("shipped");
            result
        };
        let _ = jobs.run("a\nb\u{1b}", "secret", job).await;
    }
    let key = r#"key="a\nb\u{1b}""#;
    log.assert_line_with(&[key, "attempt=1", "shipped"]);
    for outcome in ["released", "executed", "replayed"] {
        log.assert_line_with(&[key, outcome]);
    }
    assert!(!log.text().contains("secret"));
}
