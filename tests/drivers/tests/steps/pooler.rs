use test_servers::PoolMode;

const STEPS: &[&str] = &["outcomes::", "races::"];

#[test]
fn steps_commit_once_through_pgbouncer_in_session_mode() {
    PoolMode::Session.rerun(STEPS);
}

#[test]
fn steps_commit_once_through_pgbouncer_in_transaction_mode() {
    PoolMode::Transaction.rerun(STEPS);
}
