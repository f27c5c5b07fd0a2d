//! What a route keeps of a request, and who may send it again.

use super::*;

#[tokio::test(start_paused = true)]
async fn whole_request_arrives_and_the_late_retry_replays_from_a_clone_or_a_table() {
    let from_table = |shop: &Shop| {
        shop.base().route("/v1/carts/{id}/checkout", |it| {
            it.resumable().keep_request(keep())
        })
    };
    for layer in [Shop::layer, from_table] {
        let shop = Shop::half_done(layer).await;
        assert_eq!(shop.sweep_with(layer(&shop)).await, 1);
        let mut retry = order("k");
        retry.headers_mut().insert("user-agent", 1.into());
        shop.send(&layer(&shop), retry).await.assert_replay(ANSWER);
        assert_eq!((shop.starts.count(), shop.charges.count()), (2, 1));
        sleep(HOUR).await;
        assert_eq!(shop.sweep_with(layer(&shop)).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn request_holds_no_credential_and_goes_when_the_record_ends() {
    for ending in ["resumed", "retried", "resolved", "erased"] {
        let shop = Shop::half_done(Shop::layer).await;
        let dump = shop.dump().await;
        assert!(dump.contains("b00ks") && !dump.contains("t0ken"), "{dump}");
        let entry = entries(&shop.store).await.remove(0);
        match ending {
            "resumed" => assert_eq!(shop.sweep().await, 1),
            "retried" => assert_eq!(
                shop.send(&shop.base().resumable(), order("k")).await.status,
                200
            ),
            "resolved" => {
                let answer = http::Response::new("by hand");
                assert!(
                    tower_idempotency::resolve(&shop.store, &entry, answer)
                        .await
                        .unwrap()
                );
            }
            _ => assert!(shop.store.erase(&entry.key.storage_key()).await.unwrap()),
        }
        // The response repeats the body, but not the URI.
        assert!(!shop.dump().await.contains("/v1/carts/7"), "{ending}");
        let steps = StoredStep::from_entry(&entries(&shop.store).await[0]).unwrap();
        let expected = match ending {
            "erased" => 0,
            "resolved" => 1,
            _ => 2,
        };
        assert_eq!(steps.len(), expected, "{ending}");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_gives_an_earlier_record_its_request() {
    let shop = Shop::default();
    let before = shop.send(&shop.base().resumable(), order("k")).await;
    assert!(!before.headers.contains_key("idempotency-pending"));
    let after = shop.send(&shop.layer(), order("k")).await;
    assert_eq!(after.headers["idempotency-pending"], "true");
    *shop.then.lock() = Then::Succeeds;
    shop.assert_can_still_finish().await;
}

#[tokio::test(start_paused = true)]
async fn another_service_on_the_store_leaves_the_record_alone() {
    let shop = Shop::half_done(Shop::layer).await;
    assert_eq!(shop.sweep_with(shop.layer().namespace("other")).await, 0);
    shop.assert_can_still_finish().await;
}

#[cfg(feature = "encryption")]
#[tokio::test(start_paused = true)]
async fn encrypting_layer_hides_the_request_and_never_resumes_one_in_clear() {
    let encrypting = |shop: &Shop| {
        shop.layer()
            .encrypt(tower_idempotency::Keyring::new([7; 32]))
    };
    let shop = Shop::half_done(encrypting).await;
    assert!(!shop.dump().await.contains("b00ks"));
    shop.sweep_with(encrypting(&shop)).await;
    shop.send(&encrypting(&shop), order("k"))
        .await
        .assert_replay(ANSWER);

    let shop = Shop::half_done(Shop::layer).await;
    shop.sweep_with(encrypting(&shop)).await;
    sleep(HOUR).await;
    let from_another_clone = shop.layer().resumer(shop.routes(encrypting(&shop)));
    assert_eq!(from_another_clone.run_once().await.unwrap(), 1);
    assert_eq!(shop.starts.count(), 1);
    // Its client's own retry replaces it.
    *shop.then.lock() = Then::Fails;
    shop.send(&encrypting(&shop), order("k")).await;
    assert!(!shop.dump().await.contains("b00ks"));
    *shop.then.lock() = Then::Succeeds;
    sleep(HOUR).await;
    shop.sweep_with(encrypting(&shop)).await;
    shop.send(&encrypting(&shop), order("k"))
        .await
        .assert_replay(ANSWER);
}

#[tokio::test]
async fn body_over_two_mebibytes_is_refused() {
    let shop = Shop::default();
    let large = order("k").map(|_| vec![b'x'; (2 << 20) + 1].into());
    let answer = shop
        .send(&shop.layer().max_request_body(usize::MAX), large)
        .await;
    answer.assert_error(413, "request_too_large");
}

#[test]
fn credentials_and_a_missing_namespace_are_refused_at_set_up() {
    let by_token = || FingerprintRules::new().header(header::AUTHORIZATION);
    let named = || layer().namespace("");
    assert!(catch_unwind(|| drop(named().keep_request(Keep::new()))).is_ok());
    assert!(catch_unwind(|| drop(layer().keep_request(Keep::new()))).is_err());
    assert!(catch_unwind(|| drop(Keep::new().header(header::COOKIE))).is_err());
    assert!(
        catch_unwind(|| drop(named().fingerprint(by_token()).keep_request(Keep::new()))).is_err()
    );
    assert!(
        catch_unwind(|| drop(named().keep_request(Keep::new()).fingerprint(by_token()))).is_err()
    );
    assert!(catch_unwind(|| drop(named().resumer(Router::new()))).is_err());
}
