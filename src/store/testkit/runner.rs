use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::Semaphore;

use super::{
    kit::{Kit, Stop, Verdict},
    transaction::Begin,
    violations::Violation,
};
use crate::store::Store;

/// A write that went unanswered may land at any time, so a failure after one earns another run.
const RUNS: usize = 3;

/// One way to try a rule, which is named by the sentence that it states.
pub(super) struct Check {
    pub(super) rule: &'static str,
    pub(super) run: Box<dyn Fn(Kit) -> BoxFuture<'static, Verdict> + Send + Sync>,
}

/// Lists `async fn(Kit) -> Verdict` items as the checks of the rules that they are named for.
macro_rules! checks {
    ($($rule:ident),* $(,)?) => {
        vec![$(Check { rule: stringify!($rule), run: Box::new(|kit| Box::pin($rule(kit))) }),*]
    };
}
pub(super) use checks;

/// Gives the first violation of each rule.
pub(super) async fn run(
    store: &Arc<dyn Store>,
    begin: Option<Begin>,
    checks: Vec<Check>,
    at_once: usize,
) -> Vec<Violation> {
    let (turns, mut running) = (Semaphore::new(at_once), Vec::new());
    for check in &checks {
        running.push(async {
            let _turn = turns.acquire().await;
            check.violation(store, &begin).await
        });
    }
    let mut found: Vec<_> = join_all(running).await.into_iter().flatten().collect();
    found.dedup_by_key(|violation| violation.rule);
    found
}

impl Check {
    async fn violation(&self, store: &Arc<dyn Store>, begin: &Option<Begin>) -> Option<Violation> {
        let mut violation = None;
        for _ in 0..RUNS {
            let kit = Kit::new(store.clone(), begin.clone());
            violation = match spawn((self.run)(kit.clone())).await {
                Ok(()) | Err(Stop::Expired) => None,
                Err(Stop::Fault(fault)) => Some(kit.violation(self.rule, fault)),
            };
            let is_settled = violation.is_none() || !kit.has_resent_a_write();
            // Rows that cannot be freed expire.
            _ = spawn(kit.free_rows()).await;
            if is_settled {
                break;
            }
        }
        violation
    }
}

/// Starts `work` at once, on a task of its own. A panic is a fault.
pub(super) fn spawn<T: Send + 'static>(
    work: impl Future<Output = Verdict<T>> + Send + 'static,
) -> impl Future<Output = Verdict<T>> {
    let task = tokio::spawn(work);
    async { task.await.map_err(|panic| panic.to_string())? }
}
