//! Routes without steps, in both directions. Each direction uses the writer's name as its key.

use tower_idempotency::store::{Caller, ScopedKey};

use super::{
    instance::{Answer, Ending},
    on_each_store, resolve,
    versions::{
        ORDER, Options,
        Version::{self, New, Old},
        new,
    },
};

/// The version that writes, and the one that reads. The old one comes first, and so creates the tables.
const DIRECTIONS: [(Version, Version); 2] = [(Old, New), (New, Old)];

on_each_store!(
    each_replays_the_others_response_to_the_same_request_only,
    each_waits_for_the_others_running_key,
    each_refuses_the_others_abandoned_key_unless_it_may_rerun,
    each_runs_a_key_that_the_other_released,
    the_old_listing_has_the_new_records_and_nothing_for_the_routes_names,
    a_key_that_the_new_tool_resolved_replays_on_the_old_code,
);

async fn each_replays_the_others_response_to_the_same_request_only(url: &str) {
    for (writer, reader) in DIRECTIONS {
        let key = writer.name();
        let first = writer.start(url, Options::Default).await;
        assert_eq!(first.post(ORDER, key).await, Answer::ran(writer.name()));

        let other = reader.start(url, Options::Eager).await;
        assert_eq!(
            other.post(ORDER, key).await,
            Answer::replayed(writer.name())
        );
        assert_eq!(
            other.post("/orders/8", key).await,
            Answer::refused("key_reused")
        );
        assert_eq!(other.started().len(), 0);
    }
}

async fn each_waits_for_the_others_running_key(url: &str) {
    for (writer, reader) in DIRECTIONS {
        let key = writer.name();
        let first = writer.start(url, Options::Default).await;
        let running = first.pause_in(ORDER, key).await;

        let other = reader.start(url, Options::Eager).await;
        assert_eq!(
            other.post(ORDER, key).await,
            Answer::refused("request_in_progress")
        );

        assert_eq!(running.finish().await, Answer::ran(writer.name()));
        assert_eq!(
            other.post(ORDER, key).await,
            Answer::replayed(writer.name())
        );
        assert_eq!(other.started().len(), 0);
    }
}

async fn each_refuses_the_others_abandoned_key_unless_it_may_rerun(url: &str) {
    for (writer, reader) in DIRECTIONS {
        let key = writer.name();
        writer.crash_in(url, ORDER, key).await;

        let refusing = reader.start(url, Options::Default).await;
        assert_eq!(
            refusing.post(ORDER, key).await,
            Answer::refused("outcome_unknown")
        );
        assert_eq!(refusing.started().len(), 0);

        let rerunning = reader.start(url, Options::Eager).await;
        assert_eq!(rerunning.post(ORDER, key).await, Answer::ran(reader.name()));
        let restarted = writer.start(url, Options::Eager).await;
        assert_eq!(
            restarted.post(ORDER, key).await,
            Answer::replayed(reader.name())
        );
    }
}

async fn each_runs_a_key_that_the_other_released(url: &str) {
    for (writer, reader) in DIRECTIONS {
        let key = writer.name();
        let first = writer.start(url, Options::Default).await;
        let limited = first.send(ORDER, key, Ending::Status(429)).await.unwrap();
        assert_eq!(limited, Answer::Ran(429, writer.name().into()));

        let other = reader.start(url, Options::Default).await;
        assert_eq!(other.post(ORDER, key).await, Answer::ran(reader.name()));
        assert_eq!(
            first.post(ORDER, key).await,
            Answer::replayed(reader.name())
        );
    }
}

async fn the_old_listing_has_the_new_records_and_nothing_for_the_routes_names(url: &str) {
    New.crash_in(url, ORDER, "lost").await;
    let instance = New.start(url, Options::Default).await;
    instance.post(ORDER, "paid").await;
    (instance.send(ORDER, "released", Ending::Status(429)).await).unwrap();
    let _running = instance.pause_in(ORDER, "busy").await;

    let records = ["busy Running", "lost Abandoned", "paid Completed"];
    assert_eq!(Old.list(url).await, (records.map(String::from).into(), 0));

    // So the store does hold a row with the route's name.
    let key = ScopedKey::new("shop", Caller::User("zoë"), "paid").storage_key();
    let entry = new::open(url).await.1.get(&key).await.unwrap().unwrap();
    assert_eq!(entry.route.unwrap(), "POST /orders/{id}");
}

async fn a_key_that_the_new_tool_resolved_replays_on_the_old_code(url: &str) {
    for writer in [Old, New] {
        let key = writer.name();
        writer.crash_in(url, ORDER, key).await;

        resolve(url, key, r#"{"id":7}"#);

        let old = Old.start(url, Options::Eager).await;
        assert_eq!(old.post(ORDER, key).await, Answer::replayed(r#"{"id":7}"#));
        assert_eq!(old.started().len(), 0);
    }
}
