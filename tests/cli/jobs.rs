use std::time::Duration;

use tower_idempotency::job::Jobs;

use crate::fixture::{Fixture, HOUR};

fn jobs(app: &Fixture) -> Jobs {
    Jobs::new(app.store.clone(), "shipping").store_timeout(HOUR)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_listed_with_its_key_escaped_and_its_result_hidden() {
    Fixture::on_each_store(async |app| {
        let key = "a\n\0\u{1b}[2J\u{202e}é";
        jobs(&app)
            .run(key, "", async |_| Ok::<_, ()>("s3cret".to_owned()))
            .await
            .unwrap();
        app.post("alice", "request", b"").await;
        assert_eq!(app.keys("--job"), [key]);

        let listed = app.run("list --job --json").json();
        assert_eq!(
            (&listed[0]["state"], &listed[0]["scope"]),
            (&"completed".into(), &"job".into())
        );
        let show = format!("show {}", listed[0]["id"].as_str().unwrap());
        for text in [app.run("list --job").success(), app.run(&show).success()] {
            assert!(
                text.contains(r"a\n\0\u{1b}[2J\u{202e}é") && !text.contains("s3cret"),
                "{text}"
            );
        }
        assert!(
            app.run(&format!("{show} --body"))
                .success()
                .contains("\"s3cret\"")
        );
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abandoned_job_is_resolved_with_its_result_or_forgotten() {
    Fixture::on_each_store(async |app| {
        let stuck = jobs(&app).max_run_time(Duration::from_millis(300));
        for key in ["shipped", "lost"] {
            let job = |_| std::future::pending::<Result<u128, ()>>();
            stuck.run(key, "", job).await.unwrap_err();
        }
        let resolve = "resolve --job --namespace shipping --key shipped";
        app.run(&format!("{resolve} --status 200"))
            .fails_with("--result");
        app.run(&format!("{resolve} --result seven"))
            .fails_with("not JSON");
        app.run(&format!("{resolve} --result {}", u128::MAX))
            .success();
        app.run("forget --job --key lost").success();

        for (key, result) in [("shipped", u128::MAX), ("lost", 1)] {
            let ran = jobs(&app).run(key, "", async |_| Ok::<u128, ()>(1)).await;
            assert_eq!(ran.unwrap().into_value(), result);
        }
    })
    .await;
}
