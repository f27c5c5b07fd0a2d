use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::Semaphore;

use super::{
    kit::{Kit, Verdict},
    violations::Violation,
};
use crate::store::Store;

/// A write that went unanswered may land at any time, so a failure after one earns another run.
const RUNS: usize = 3;

/// One check, named by the sentence that it proves.
pub(super) struct Rule<K = Kit> {
    pub(super) name: &'static str,
    pub(super) check: fn(K) -> BoxFuture<'static, Verdict>,
}

/// Lists `async fn(Kit) -> Verdict` items as rules.
macro_rules! rules {
    ($($name:ident),* $(,)?) => {
        &[$(Rule { name: stringify!($name), check: |kit| Box::pin($name(kit)) }),*]
    };
}
pub(super) use rules;

pub(super) async fn run<K>(
    store: &Arc<dyn Store>,
    rules: &[&[Rule<K>]],
    at_once: usize,
    equip: impl Fn(Kit) -> K,
) -> Vec<Violation> {
    let turns = Semaphore::new(at_once);
    let mut checks = Vec::new();
    for rule in rules.iter().copied().flatten() {
        checks.push(check(store, rule, &turns, &equip));
    }
    join_all(checks).await.into_iter().flatten().collect()
}

async fn check<K>(
    store: &Arc<dyn Store>,
    rule: &Rule<K>,
    turns: &Semaphore,
    equip: &impl Fn(Kit) -> K,
) -> Option<Violation> {
    let _turn = turns.acquire().await;
    let mut violation = None;
    for _ in 0..RUNS {
        let kit = Kit::new(store.clone());
        let verdict = start((rule.check)(equip(kit.clone()))).await;
        violation = verdict.err().map(|fault| kit.violation(rule.name, fault));
        let is_settled = violation.is_none() || !kit.has_resent_a_write();
        // Rows that cannot be freed expire.
        _ = start(kit.free_rows()).await;
        if is_settled {
            break;
        }
    }
    violation
}

/// Starts `work` at once, on a task of its own. A panic is a fault.
pub(super) fn start<T: Send + 'static>(
    work: impl Future<Output = Verdict<T>> + Send + 'static,
) -> impl Future<Output = Verdict<T>> {
    let task = tokio::spawn(work);
    async { task.await.map_err(|panic| panic.to_string())? }
}
