//! A resumed handler takes the path of its first attempt, or is stopped.

use std::pin::pin;

use futures_util::{
    StreamExt,
    future::{Either, select},
    stream::FuturesUnordered,
};
use tokio::time::sleep;

use super::*;

#[tokio::test]
async fn an_early_answer_does_not_bury_a_charge() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let failing = started.failing_checkout(store.layer());
    failing.send(payment()).await;
    let sold_out = started.app(store.layer(), async |_, _, _| {
        Ok((StatusCode::CONFLICT, "sold out"))
    });
    assert_mistake(&sold_out.send(payment()).await, r#"step "charge""#);
    assert_eq!(only_entry(&store.memory).await.record.response(), None);
    let mended = started.checkout(store.layer());
    mended.send(payment()).await.assert_fresh("1 Done(2)");
}

#[tokio::test]
async fn an_early_answer_does_not_bury_a_charge_that_had_no_answer() {
    let app = Started::default().app(layer(), async |start, steps, started| {
        if start == 1 {
            started.call(&steps, "charge", None).await?;
        }
        Ok("sold out")
    });
    app.send(payment()).await.assert_fresh("provider");
    assert_mistake(&app.send(payment()).await, r#"step "charge""#);
}

#[tokio::test]
async fn no_fallback_starts_after_an_err_and_the_retry_asks_the_first_provider() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        if started
            .call(&steps, "a", (start > 1).then_some(0))
            .await
            .is_ok()
        {
            return Ok("at a");
        }
        _ = started.run(&steps, "b").await;
        Ok("at b")
    });
    let answer = app.send(payment()).await;
    let problem = answer.assert_error(503, "store_unavailable");
    let detail = problem["detail"].as_str().unwrap();
    assert!(detail.contains(r#"step "a" failed: its closure gave no answer"#));
    assert!(detail.contains(r#"step "b""#), "{detail}");
    app.send(payment()).await.assert_fresh("at a");
    assert_eq!(started.names(), ["a", "a"]);
}

/// `is_reached` says for each attempt whether its call gets as far as the first provider.
async fn charges_with_a_fallback(is_reached: [bool; 2]) -> Vec<&'static str> {
    let started = Started::default();
    let app = started.app(layer(), move |start, steps, started| async move {
        let at_a = steps.run("a", async |step| {
            started.note("a", &step);
            let is_uncharged = !is_reached[start - 1] && !step.is_repeat();
            is_uncharged.then_some(None::<u8>).ok_or(Failure::Provider)
        });
        if at_a.await?.is_none() {
            started.run(&steps, "b").await?;
        }
        Err::<(), _>(Failure::Provider)
    });
    for _ in is_reached {
        app.send(payment()).await.assert_fresh("provider");
    }
    started.names()
}

#[tokio::test]
async fn a_fallback_follows_a_result_that_says_nothing_was_charged() {
    assert_eq!(charges_with_a_fallback([false, true]).await, ["a", "b"]);
    assert_eq!(charges_with_a_fallback([true, false]).await, ["a", "a"]);
}

#[tokio::test]
async fn no_step_frees_the_stock_after_an_err() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        started.run(&steps, "reserve").await?;
        let charge = started.call(&steps, "charge", (start > 1).then_some(0));
        if let Err(error) = charge.await {
            started.run(&steps, "free").await?;
            return Err(error);
        }
        Ok("ordered")
    });
    (app.send(payment()).await).assert_error(503, "store_unavailable");
    app.send(payment()).await.assert_fresh("ordered");
    assert_eq!(started.names(), ["reserve", "charge", "charge"]);
}

#[tokio::test]
async fn a_handler_may_answer_after_an_err_of_its_last_step() {
    let app = Started::default().app(layer(), async |_, steps, started| {
        _ = started.call(&steps, "mail", None).await;
        Ok("ordered")
    });
    app.send(payment()).await.assert_fresh("ordered");
    app.send(payment()).await.assert_replay("ordered");
}

#[tokio::test(start_paused = true)]
async fn a_race_has_the_same_winner_although_both_have_ended() {
    for books in [true, false] {
        let started = Started::default();
        let app = started.app(layer(), move |start, steps, started| async move {
            let slow = pin!(started.call(&steps, "slow", Some(2)));
            let fast = pin!(started.call(&steps, "fast", Some(1)));
            let (winner, loser) = match select(slow, fast).await {
                Either::Left((_, loser)) => ("book slow", loser),
                Either::Right((_, loser)) => ("book fast", loser),
            };
            loser.await?;
            if books {
                started.run(&steps, winner).await?;
            }
            (start > 1).then_some(winner).ok_or(Failure::Provider)
        });
        app.send(payment()).await.assert_fresh("provider");
        app.send(payment()).await.assert_fresh("book fast");
        assert_eq!(started.names().len(), 2 + usize::from(books));
    }
}

#[tokio::test(start_paused = true)]
async fn the_loser_of_a_race_does_not_run_again() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        let winner = tokio::select! {
            _ = started.call(&steps, "a", Some(if start == 1 { 2 } else { 0 })) => "book a",
            _ = started.call(&steps, "b", Some(1)) => "book b",
        };
        started.run(&steps, winner).await?;
        (start > 20).then_some(winner).ok_or(Failure::Provider)
    });
    for _ in 0..20 {
        app.send(payment()).await.assert_fresh("provider");
    }
    app.send(payment()).await.assert_fresh("book b");
    assert_eq!(started.names().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_not_being_polled_holds_up_no_other() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        let quotes = [("a", "book a"), ("b", "book b"), ("c", "book c")];
        let quote = async |(name, next)| started.call(&steps, name, Some(1)).await.map(|_| next);
        let mut quotes = FuturesUnordered::from_iter(quotes.map(quote));
        let mut booked = Vec::new();
        while let Some(next) = quotes.next().await {
            booked.push(started.run(&steps, next?).await?);
        }
        (start > 1)
            .then(|| format!("{booked:?}"))
            .ok_or(Failure::Provider)
    });
    let began = tokio::time::Instant::now();
    app.send(payment()).await.assert_fresh("provider");
    app.send(payment()).await.assert_fresh("[4, 5, 6]");
    assert_eq!((began.elapsed(), started.names().len()), (SECOND, 6));
}

#[tokio::test(flavor = "multi_thread")]
async fn steps_may_run_in_tasks_of_their_own() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        let tasks = [["a", "a2"], ["b", "b2"], ["c", "c2"]].map(|names| {
            let (steps, started) = (steps.clone(), started.clone());
            tokio::spawn(async move {
                started.run(&steps, names[0]).await?;
                started.run(&steps, names[1]).await
            })
        });
        for task in tasks {
            task.await.unwrap()?;
        }
        started.run(&steps, "last").await?;
        (start > 1).then_some("done").ok_or(Failure::Provider)
    });
    app.send(payment()).await.assert_fresh("provider");
    app.send(payment()).await.assert_fresh("done");
    assert_eq!(started.names().len(), 7);
}

#[tokio::test(start_paused = true)]
async fn concurrent_steps_share_the_write_of_their_starts_and_a_repeat_writes_none() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let app = started.app(store.layer(), async |_, steps, started| {
        let call = |name| started.call(&steps, name, Some(9));
        let all = async { tokio::join!(call("a"), call("b"), call("c")) };
        assert!(tokio::time::timeout(SECOND, all).await.is_err());
        Err::<(), _>(Failure::Provider)
    });
    for _ in 0..2 {
        app.send(payment()).await.assert_fresh("provider");
    }
    assert_eq!(
        (started.names().len(), store.count(Operation::Step)),
        (6, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_once_step_whose_sibling_fails_at_once_runs_on_the_retry() {
    let delays = [
        None,
        Some(Fault::Delay(SECOND)),
        Some(Fault::SlowReply(SECOND)),
    ];
    for (delay, is_step) in delays.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let (store, started) = (FaultyStore::default(), Started::default());
        delay.inspect(|delay| store.set(Operation::Step, *delay));
        let app = started.app(store.layer(), move |start, steps, started| async move {
            let mail = async { Ok(started.once(&steps, "mail").await?) };
            let answer = async || (start > 1).then_some(()).ok_or(Failure::Provider);
            let sibling = async {
                match is_step {
                    true => steps.run("charge", async |_| answer().await).await,
                    false => answer().await,
                }
            };
            Ok(format!(
                "{:?}",
                futures_util::future::try_join(mail, sibling).await?.0
            ))
        });
        app.send(payment()).await.assert_fresh("provider");
        assert_eq!(started.names(), [""; 0]);
        app.send(payment()).await.assert_fresh("Done(1)");
    }
}

#[tokio::test]
async fn a_once_step_runs_again_after_nothing_happened() {
    let app = Started::default().app(layer(), async |start, steps, started| {
        let mail = steps.once("mail", async |step| {
            let number = started.note("mail", &step);
            step.nothing_happened();
            (start > 2).then_some(number).ok_or(Failure::Provider)
        });
        Ok(format!("{:?}", mail.await?))
    });
    for body in ["provider", "provider", "Done(3)"] {
        app.send(payment()).await.assert_fresh(body);
    }
}

#[tokio::test]
async fn nothing_happened_takes_back_no_start_of_an_earlier_attempt() {
    let app = Started::default().app(layer(), async |start, steps, _| {
        let charge = steps.run("charge", async |step| {
            if start != 2 {
                step.nothing_happened();
            }
            Err::<(), _>(Failure::Repeat(step.is_repeat()))
        });
        charge.await
    });
    for is_repeat in ["false", "false", "true", "true"] {
        app.send(payment()).await.assert_fresh(is_repeat);
    }
}

#[tokio::test]
async fn an_unknown_stays_unknown_in_front_of_the_steps_that_followed_it() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        let mail = steps.once("mail", async |_| Err::<(), _>(Failure::Provider));
        let mail = mail.await?;
        started.run(&steps, "note").await?;
        (start > 2)
            .then(|| format!("{mail:?}"))
            .ok_or(Failure::Provider)
    });
    for body in ["provider", "provider", "Unknown"] {
        app.send(payment()).await.assert_fresh(body);
    }
    assert_eq!(started.names(), ["note"]);
}

#[tokio::test]
async fn a_step_inside_a_step_is_refused() {
    let started = Started::default();
    let app = started.app(layer(), async |_, steps, started| {
        let outer = steps.run("outer", async |_| started.run(&steps, "inner").await);
        Ok(outer.await?.to_string())
    });
    let words = r#"step "inner" failed: it is inside step "outer""#;
    assert_mistake(&app.send(payment()).await, words);
    assert_eq!(started.names(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_replay_may_take_longer_than_lock_timeout_while_it_makes_progress() {
    let app = Started::default().app(layer(), async |start, steps, started| {
        let slow = async {
            for name in ["a", "b", "c"] {
                sleep(20 * SECOND).await;
                started.run(&steps, name).await?;
            }
            Ok::<_, Failure>(())
        };
        let last = started.call(&steps, "last", Some(if start == 1 { 99 } else { 0 }));
        let interrupted = async {
            slow.await?;
            (start > 1).then_some(()).ok_or(Failure::Provider)
        };
        Ok(tokio::try_join!(last, interrupted)?.0.to_string())
    });
    app.send(payment()).await.assert_fresh("provider");
    app.send(payment()).await.assert_fresh("5");
}
