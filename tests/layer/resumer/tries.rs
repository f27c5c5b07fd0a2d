//! When a resumer tries a key, and when it leaves one to an operator.

use super::*;

#[tokio::test(start_paused = true)]
async fn key_is_left_to_its_client_at_first_and_later_tries_back_off() {
    let shop = Shop::default();
    shop.send(&shop.layer(), order("k")).await;
    let mut tried_at = Vec::new();
    for minute in 0..200 {
        if shop.sweep().await == 1 {
            tried_at.push(minute);
        }
        sleep(MINUTE).await;
    }
    assert_eq!(tried_at, [1, 3, 7, 15, 31, 63, 123, 183]);
}

#[tokio::test(start_paused = true)]
async fn key_that_began_no_step_is_not_resumed_and_can_be_released() {
    for (status, records) in [
        (StatusCode::BAD_GATEWAY, 1),
        (StatusCode::TOO_MANY_REQUESTS, 0),
    ] {
        let shop = Shop::default();
        let layer = shop.layer().scope(Scope::global());
        let app = App::new(layer.clone(), move |_, _| async move { status });
        assert!(
            !app.send(payment())
                .await
                .headers
                .contains_key("idempotency-pending")
        );
        sleep(2 * MINUTE).await;
        assert_eq!(
            layer.resumer(app.router.clone()).run_once().await.unwrap(),
            0
        );
        assert_eq!(entries(&shop.store).await.len(), records);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_that_races_two_resumers_runs_once() {
    for delay in [Duration::ZERO, SECOND / 2] {
        let shop = Shop::half_done(Shop::layer).await;
        let retry = async {
            sleep(delay).await;
            shop.send(&shop.layer().wait_for(MINUTE), order("k")).await
        };
        let (_, answer, _) = tokio::join!(shop.sweep(), retry, shop.sweep());
        assert_eq!((answer.status.as_u16(), shop.starts.count()), (200, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn deploy_that_cannot_run_the_request_stores_nothing() {
    let deploys: [fn(&Shop) -> Router; _] = [
        |_| Router::new(),
        |shop| {
            shop.routes(
                shop.base()
                    .keep_request(Keep::new().extension::<u8>("user")),
            )
        },
        |shop| shop.routes(shop.base().keep_request(Keep::new())),
        |shop| shop.routes(shop.base().resumable()),
        |shop| shop.routes(shop.layer().namespace("other")),
        |shop| shop.routes(shop.layer()).route_layer(from_fn(authenticate)),
    ];
    for deploy in deploys {
        let shop = Shop::half_done(Shop::layer).await;
        for _ in 0..12 {
            assert_eq!(
                shop.layer()
                    .resumer(deploy(&shop))
                    .run_once()
                    .await
                    .unwrap(),
                1
            );
            sleep(HOUR).await;
        }
        assert_eq!(shop.starts.count(), 1);
        shop.assert_can_still_finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn service_that_does_not_get_ready_holds_no_key() {
    #[derive(Clone)]
    struct Closed;

    impl<R> tower::Service<R> for Closed {
        type Response = Response;
        type Error = ();
        type Future = std::future::Pending<Result<Response, ()>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ()>> {
            Poll::Ready(Err(()))
        }

        fn call(&mut self, _: R) -> Self::Future {
            std::future::pending()
        }
    }

    let shop = Shop::half_done(Shop::layer).await;
    assert_eq!(shop.layer().resumer(Closed).run_once().await.unwrap(), 1);
    shop.assert_can_still_finish().await;
}

#[tokio::test(start_paused = true)]
async fn route_without_the_layer_holds_the_key_after_one_try() {
    for handler in [post(async || "ran"), post(std::future::pending::<()>)] {
        let shop = Shop::half_done(Shop::layer).await;
        let bare = Router::new().route("/v1/carts/{id}/checkout", handler);
        assert_eq!(shop.layer().resumer(bare).run_once().await.unwrap(), 1);
        shop.assert_held().await;
    }
}

#[tokio::test(start_paused = true)]
async fn request_that_kills_its_process_is_held_after_five_tries() {
    let shop = Shop::half_done(Shop::layer).await;
    *shop.then.lock() = Then::Hangs;
    for _ in 0..8 {
        // Its try never ends, and its attempt is dropped.
        let sweep = shop.sweep_with(shop.layer().max_run_time(MINUTE));
        let _killed = tokio::time::timeout(SECOND, sweep).await;
        sleep(2 * HOUR).await;
    }
    assert_eq!(shop.starts.count(), 1 + 5);
    shop.assert_held().await;
}

#[tokio::test(start_paused = true)]
async fn request_that_kills_its_process_gets_no_other_held() {
    let (shop, killed) = (Shop::default(), Arc::new(tokio::sync::Notify::new()));
    let process = || {
        let layer = shop.layer().scope(Scope::global()).max_run_time(MINUTE);
        let killed = Arc::clone(&killed);
        let app = App::new(layer.clone(), move |_, mut request| {
            let (steps, killed): (Steps, _) =
                (request.extensions_mut().remove().unwrap(), killed.clone());
            let is_poison = request.uri() == "/poison";
            async move {
                let step = steps.run("step", async |step| {
                    step.unattended()
                        .then_some(())
                        .ok_or(tower::BoxError::from("down"))?;
                    if is_poison {
                        killed.notify_waiters();
                    }
                    // So an attempt that outlives its killed try does not finish.
                    tokio::select! {
                        () = sleep(SECOND), if !is_poison => Ok(()),
                        () = killed.notified() => Err(tower::BoxError::from("killed")),
                    }
                });
                step.await.map_err(|_| StatusCode::BAD_GATEWAY)
            }
        });
        (layer.resumer(app.router.clone()), app)
    };
    let request = |path: &str| keyed(path).uri(path).with("");
    let paths = ["/a", "/b", "/poison", "/c", "/d"];
    for path in paths {
        process().1.send(request(path)).await;
    }
    for _ in 0..8 {
        sleep(HOUR).await;
        let (resumer, _) = process();
        tokio::select! { biased;
            () = async { killed.notified().await; sleep(SECOND / 10).await } => killed.notify_waiters(),
            _ = resumer.run_once() => {}
        }
    }
    for path in paths {
        let answer = process().1.send(request(path)).await;
        assert_eq!(answer.is_replay(), path != "/poison", "{path}: {answer:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn overdue_request_that_is_not_undone_is_held_after_ten_tries() {
    let shop = Shop::half_done(Shop::layer).await;
    sleep(24 * HOUR).await;
    for _ in 0..12 {
        shop.sweep().await;
        sleep(HOUR).await;
    }
    assert_eq!(shop.starts.count(), 1 + 10);
    shop.assert_held().await;
}

#[tokio::test(start_paused = true)]
async fn running_resumer_finishes_keys_beside_a_hung_one_until_the_drain() {
    let shop = Shop::half_done(Shop::layer).await;
    *shop.then.lock() = Then::Hangs;
    let layer = shop.layer();
    let resumer = tokio::spawn(layer.resumer(shop.routes(layer.clone())).run());
    sleep(SECOND).await;
    *shop.then.lock() = Then::Fails;
    shop.send(&layer, order("second")).await;
    *shop.then.lock() = Then::Succeeds;
    sleep(3 * MINUTE).await;
    shop.send(&layer, order("second"))
        .await
        .assert_replay(ANSWER);
    layer.drain().await;
    tokio::time::timeout(SECOND, resumer)
        .await
        .unwrap()
        .unwrap();
}
