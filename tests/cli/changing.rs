//! The runbook's commands, on a route whose resumer would wait for an hour.

use std::sync::{Arc, Mutex};

use axum::{Router, body::Body, routing::post};
use http::{Request, StatusCode};
use serde_json::json;
use tower::{BoxError, ServiceExt};
use tower_idempotency::{
    IDEMPOTENCY_KEY, IdempotencyLayer, Keep, Keyring, Resumer, Scope, StepError, Steps,
};

use crate::{
    fixture::{Fixture, HOUR, Run, tool},
    shop::Shop,
};

#[derive(Clone, Default)]
struct Providers {
    calls: Arc<Mutex<Vec<&'static str>>>,
    down: Arc<Mutex<&'static str>>,
}

impl Providers {
    async fn call(&self, name: &'static str) -> Result<(), BoxError> {
        self.calls.lock().unwrap().push(name);
        let is_up = *self.down.lock().unwrap() != name;
        Ok(is_up.then_some(()).ok_or("no answer")?)
    }

    async fn checkout(&self, steps: Steps) -> Result<StatusCode, BoxError> {
        let forward = async {
            steps.run("charge", |_| self.call("charge")).await?;
            steps.run("order", |_| self.call("order")).await?;
            steps.once("mail", |_| self.call("mail")).await?.known()?;
            Ok::<_, BoxError>(StatusCode::CREATED)
        };
        match forward.await {
            Err(error) if error.downcast_ref().is_some_and(StepError::is_overdue) => {
                steps.undo().run("refund", |_| self.call("refund")).await?;
                Ok(StatusCode::FAILED_DEPENDENCY)
            }
            other => other,
        }
    }
}

struct Checkout {
    providers: Providers,
    routes: Router,
    resumer: Resumer,
}

impl Checkout {
    /// One that has failed at the step `down`, whose provider is back.
    async fn failed_at(down: &'static str, app: &Fixture, keyring: Option<Keyring>) -> Self {
        let mut layer = IdempotencyLayer::new(app.store.clone(), Scope::global());
        if let Some(keyring) = keyring {
            layer = layer.encrypt(keyring);
        }
        let layer = layer
            .store_timeout(HOUR)
            .namespace("shop")
            .resumable()
            .keep_request(Keep::new());
        let providers = Providers::default();
        let own = providers.clone();
        let handler =
            async move |steps| own.checkout(steps).await.unwrap_or(StatusCode::BAD_GATEWAY);
        let routes = Router::new().route("/carts/{id}", post(handler).layer(layer.clone()));
        let resumer = layer.resumer(routes.clone()).after(HOUR);
        let checkout = Self {
            providers,
            routes,
            resumer,
        };
        *checkout.providers.down.lock().unwrap() = down;
        assert_eq!(checkout.retry().await, 502);
        *checkout.providers.down.lock().unwrap() = "";
        checkout.providers.calls.lock().unwrap().clear();
        checkout
    }

    async fn retry(&self) -> StatusCode {
        let request = Request::post("/carts/7").header(IDEMPOTENCY_KEY, "cart");
        let response = self
            .routes
            .clone()
            .oneshot(request.body(Body::empty()).unwrap());
        response.await.unwrap().status()
    }

    /// The steps that a sweep runs, if it tries the key.
    async fn sweep(&self) -> Option<String> {
        let tried = self.resumer.run_once().await.unwrap();
        let calls = std::mem::take(&mut *self.providers.calls.lock().unwrap());
        (tried > 0).then(|| calls.join(" "))
    }
}

#[tokio::test]
async fn resume_makes_a_key_due_at_once_and_only_once() {
    Fixture::on_each_store(async |app| {
        let checkout = Checkout::failed_at("order", &app, None).await;
        assert_eq!(checkout.sweep().await, None);
        assert_eq!(app.keys("--state suspended"), ["cart"]);

        *checkout.providers.down.lock().unwrap() = "order";
        app.run("resume --key cart").success();
        assert_eq!(checkout.sweep().await.unwrap(), "order");
        assert_eq!(checkout.sweep().await, None);

        let held = app.run("hold --key cart --json").json();
        assert_eq!(
            json!([held["state"], held["waiting"], held["resumer_tries"]]),
            json!(["abandoned", "held", 1])
        );
        assert_eq!(checkout.retry().await, 500);
        assert!(app.keys("--state suspended").is_empty());
        assert_eq!(
            [app.keys("--state held"), app.keys("--state abandoned")],
            [["cart"]; 2]
        );

        *checkout.providers.down.lock().unwrap() = "";
        app.run("resume --key cart").success();
        assert_eq!(checkout.sweep().await.unwrap(), "order mail");
        assert_eq!(checkout.retry().await, 201);
    })
    .await;
}

#[tokio::test]
async fn resume_clears_the_count_that_held_a_key() {
    let app = Fixture::sqlite().await;
    let mut checkout = Checkout::failed_at("order", &app, None).await;
    checkout.resumer = checkout.resumer.after(std::time::Duration::ZERO);
    *checkout.providers.down.lock().unwrap() = "refund";
    for command in ["give-up", "resume"] {
        app.run(&format!("{command} --key cart")).success();
        for _ in 0..10 {
            assert_eq!(checkout.sweep().await.unwrap(), "refund");
        }
        assert_eq!(app.keys("--state held"), ["cart"]);
    }
}

#[tokio::test]
async fn a_refund_that_was_made_by_hand_is_not_made_again() {
    let app = Fixture::sqlite().await;
    let checkout = Checkout::failed_at("order", &app, None).await;

    app.run("hold --key cart").success();
    app.run("step set refund --undo --key cart --result null")
        .success();
    app.run("give-up --key cart").success();

    assert_eq!(checkout.sweep().await.unwrap(), "");
    assert_eq!(checkout.retry().await, 424);
}

#[tokio::test]
async fn an_unknown_step_is_set_or_cleared_under_its_encryption_key() {
    for (change, calls) in [("set mail --result null", ""), ("clear mail", "mail")] {
        let app = Fixture::sqlite().await;
        let checkout = Checkout::failed_at("mail", &app, Some(Keyring::new([7; 32]))).await;
        checkout.retry().await;
        let with_key = |line: &str| {
            let mut command = tool(&app.url, line);
            command.env("TOWER_IDEMPOTENCY_KEYRING", "07".repeat(32));
            Run::of(command)
        };
        let shown = with_key("show --key cart --json").json();
        assert_eq!(shown["steps"][2]["outcome"], "unknown");
        let find = format!(
            "list --step-key {}",
            shown["steps"][2]["key"].as_str().unwrap()
        );
        assert!(app.run(&find).stderr.contains("need its key"));
        assert!(with_key(&find).success().contains("cart"));

        let line = format!("step {change} {}", shown["id"].as_str().unwrap());
        with_key(&line).fails_with("hold it first");
        app.run("hold --key cart").success();
        app.run(&line).fails_with("encrypted with the key");
        with_key(&line).success();
        app.run("resume --key cart").success();

        assert_eq!(checkout.sweep().await.unwrap(), calls);
        assert_eq!(checkout.retry().await, 201);
    }
}

#[tokio::test]
async fn show_tells_the_times_the_host_and_the_reasons_until_they_are_erased() {
    let app = Fixture::sqlite().await;
    Checkout::failed_at("order", &app, None).await;
    app.run_with("hold --key cart --reason", &["ticket 7\x1b[2J"])
        .success();
    app.run_with("hold --key cart --reason", &[&"x".repeat(501)])
        .fails_with("500 bytes");

    let (text, shown) = (
        app.run("show --key cart").success(),
        app.run("show --key cart --json").json(),
    );
    let at = |pointer| shown.pointer(pointer).unwrap().as_str().unwrap();
    for line in [
        format!(
            "charge\nTIMES      began {}, ended {}\n",
            at("/steps/0/began_at"),
            at("/steps/0/ended_at")
        ),
        format!(
            "order\nTIMES      began {}, was under way",
            at("/steps/1/began_at")
        ),
        format!(
            "OTHERS     never began, or did nothing\nHOST       {}\n",
            at("/host")
        ),
        format!(
            "CHANGE     {}  hold\nREASON     ticket 7\\u{{1b}}[2J\n",
            at("/changes/0/at")
        ),
    ] {
        assert!(text.contains(&line), "{line:?} in {text}");
    }
    assert!(
        [
            "/claimed_at",
            "/steps/0/began_at",
            "/steps/0/ended_at",
            "/changes/0/at"
        ]
        .map(at)
        .is_sorted()
    );
    assert!(
        app.run("show --key cart --step mail")
            .stderr
            .contains("never began")
    );

    assert!(
        app.run("resolve --key cart --status 410 --reason gone")
            .success()
            .contains("REASON     gone")
    );
    app.run("erase --key cart").success();
    assert!(!app.run("show --key cart").success().contains("REASON"));
}

#[tokio::test]
async fn no_change_follows_a_show_that_is_out_of_date() {
    let app = Fixture::sqlite().await;
    let checkout = Checkout::failed_at("mail", &app, None).await;
    let seen = || {
        format!(
            "--key cart --seen {}",
            app.run("show --key cart --json").json()["seen"]
                .as_str()
                .unwrap()
        )
    };
    let stale = seen();
    checkout.retry().await;

    for command in [
        "hold",
        "resume",
        "give-up",
        "step clear mail",
        "resolve --status 200",
        "forget --discard-steps",
    ] {
        app.run(&format!("{command} {stale}"))
            .fails_with("changed after it was read");
    }
    app.run(&format!("hold {}", seen())).success();
    app.run(&format!("forget --discard-steps {}", seen()))
        .success();
}

#[tokio::test]
async fn records_are_found_by_route_time_and_a_steps_key() {
    let app = Fixture::sqlite().await;
    let shop = Shop::new(&app);
    shop.checkout("cart", 502).await;
    app.post("alice", "paid", b"").await;
    let key = shop.started.key("receipt");

    for (filter, keys) in [
        ("--route /orders", &["cart", "paid"][..]),
        ("--route /order", &[]),
        ("--since 1h --before 2200-01-01", &["cart", "paid"]),
        ("--before 1h", &[]),
        ("--since 2200-01-01T00:00:00Z", &[]),
        ("--key cart --user alice --namespace= --before 1h", &[]),
        (&format!("--step-key {key}"), &["cart"]),
        ("--step-key 7", &[]),
        ("--state suspended,completed", &["cart", "paid"]),
    ] {
        assert_eq!(app.keys(filter), keys, "{filter}");
    }
    let by_method = app.run_with("list --route", &["PUT /orders"]).success();
    assert!(by_method.contains("cart") && !by_method.contains("paid"));
    app.run("list --since yesterday").fails_with("how long ago");
    app.run(&format!("forget {} --before 1h", "0".repeat(64)))
        .fails_with("cannot be used");
}
