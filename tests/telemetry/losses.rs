//! Leases and records that an attempt has lost.

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower_idempotency::{
    OnAbandoned, StepError,
    job::{Job, Jobs},
    store::{Forget, StoreAdmin},
};

use crate::{log::Log, support::*};

/// How many leases and how many records `story` loses, by the metrics and by the log alike.
async fn lost(story: impl AsyncFnOnce(FaultyStore)) -> [usize; 2] {
    let (log, _guard) = Log::capture();
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    story(FaultyStore::default()).await;
    let text = recorder.handle().render();
    let [leases, records] = ["leases", "records"].map(|name| -> usize {
        let name = format!("idempotency_{name}_lost_total ");
        let value = text.lines().find_map(|line| line.strip_prefix(&name));
        value.unwrap().parse().unwrap()
    });
    let lines = |level: &str, words: &str| {
        let is_it = |line: &&str| {
            [level, words, "key=\"k\""]
                .iter()
                .all(|it| line.contains(it))
        };
        log.text().lines().filter(is_it).count()
    };
    assert_eq!(lines("ERROR", "is gone"), records);
    assert_eq!(lines("WARN", "lost a lease"), leases - records);
    [leases, records]
}

#[tokio::test(start_paused = true)]
async fn a_record_that_has_gone_is_reported_once_by_a_renewal_or_the_completion() {
    for (time, is_running) in [(SECOND, false), (60 * SECOND, true), (20 * SECOND, false)] {
        let story = async |store: FaultyStore| {
            App::slow(store.layer(), time).begin(payment()).await;
            let key = entries(&store.memory).await[0].key.storage_key();
            store.memory.forget(&key, Forget::Always).await.unwrap();
            sleep(30 * SECOND).await;
            assert_eq!(store.count(Operation::Complete) == 0, is_running);
        };
        assert_eq!(lost(story).await, [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resumable_attempt_that_was_taken_over_is_reported_however_it_goes_on() {
    for goes_on in ["renewing", "step", "next step", "failure", "success"] {
        let story = async |store: FaultyStore| {
            let rival = Jobs::new(store.memory.clone(), "").resumable();
            store.set(Operation::Renew, Fault::Fail);
            let overtaken = async || {
                sleep(31 * SECOND).await;
                let finish = async |job: Job| {
                    job.steps().retired("a");
                    Ok::<_, ()>(())
                };
                rival.run("k", "", finish).await.unwrap();
                store.heal();
                Ok::<_, Option<StepError>>(())
            };
            let job = async |job: Job| {
                if goes_on == "step" {
                    return job.steps().run("a", async |_| overtaken().await).await;
                }
                overtaken().await?;
                match goes_on {
                    "renewing" => sleep(20 * SECOND).await,
                    "next step" => {
                        job.steps()
                            .run("a", async |_| Ok::<_, StepError>(()))
                            .await?
                    }
                    "failure" => return Err(None),
                    _ => {}
                }
                Ok(())
            };
            let jobs = Jobs::new(store.clone(), "").resumable();
            assert!(jobs.run("k", "", job).await.unwrap().replayed());
        };
        assert_eq!(lost(story).await, [1, 0], "{goes_on}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_meets_its_own_last_write_has_lost_nothing() {
    let slow = Fault::SlowReply(4 * SECOND);
    for (fault, result) in [(slow, Ok(())), (slow, Err(())), (Fault::LoseReply, Err(()))] {
        for is_resumable in [false, true] {
            let story = async |store: FaultyStore| {
                for operation in [Operation::Complete, Operation::Release, Operation::Suspend] {
                    store.set(operation, fault);
                }
                let jobs = Jobs::new(store.clone(), "").on_abandoned(OnAbandoned::Rerun);
                let jobs = if is_resumable { jobs.resumable() } else { jobs };
                let job = async |_| {
                    sleep(5 * SECOND).await;
                    result
                };
                assert_eq!(jobs.run("k", "", job).await.is_ok(), result.is_ok());
                assert!(store.count(Operation::Renew) > 0);
                store.heal();
                jobs.drain().await;
            };
            assert_eq!(lost(story).await, [0, 0]);
        }
    }
}
