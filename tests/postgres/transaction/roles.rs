//! Handlers that take another role or search path, as row-level security has them do.

use tower_idempotency::Transaction;

use super::{Books, LEVELS, answer, insert, request, run, send};
use crate::{execute, select};

/// Roles are shared by all databases, so each test names its own.
async fn with_a_tenant(role: &str) -> Books {
    let books = Books::new().await;
    let sql = format!("CREATE ROLE {role}; GRANT ALL ON entries, entries_id_seq TO {role}");
    execute(&books.pool, &sql).await;
    books
}

#[tokio::test]
async fn the_response_commits_after_the_handler_took_a_role_with_no_rights_to_the_records() {
    let books = with_a_tenant(r#""it's \ odd""#).await;
    for (level, id) in LEVELS.into_iter().zip(1..) {
        let app = books.app(
            books.layer().transaction(level),
            async |mut t: Transaction| {
                run(&mut t, r#"SET LOCAL ROLE "it's \ odd""#).await.unwrap();
                insert(&mut t).await
            },
        );
        let key = id.to_string();
        assert_eq!(send(&app, &key).await, format!("200 {id}"));
        assert_eq!(send(&app, &key).await, format!("200 {id} replayed"));
    }
    assert_eq!(books.starts_and_entries().await, (3, 3));
}

#[tokio::test]
async fn the_response_goes_to_the_stores_table_whatever_the_handlers_search_path() {
    let books = Books::new().await;
    let decoy = "CREATE SCHEMA own; CREATE TABLE own.idempotency_records \
        (LIKE idempotency_records INCLUDING ALL)";
    execute(&books.pool, decoy).await;
    for path in ["SET LOCAL search_path = own", "SET LOCAL search_path = ''"] {
        let app = books.app(books.layer(), async move |mut t: Transaction| {
            insert(&mut t).await;
            run(&mut t, path).await.unwrap();
        });
        let key = path.len().to_string();
        assert_eq!(send(&app, &key).await, "200");
        assert_eq!(send(&app, &key).await, "200 replayed");
    }
    let strays = "SELECT count(*) FROM own.idempotency_records";
    assert_eq!(select(&books.pool, strays).await, "0");
    assert_eq!(books.starts_and_entries().await, (2, 2));
}

#[tokio::test]
async fn deferred_triggers_run_as_the_handlers_role() {
    let books = with_a_tenant("deferring").await;
    let trigger = "CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN ASSERT current_user = 'deferring'; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON entries INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION at_commit()";
    execute(&books.pool, trigger).await;
    let app = books.app(books.layer(), async |mut t: Transaction| {
        run(&mut t, "SET LOCAL ROLE deferring").await.unwrap();
        insert(&mut t).await
    });
    assert_eq!(send(&app, "key").await, "200 1");
    assert_eq!(answer(&app, request(None)).await, "200 2");
}
