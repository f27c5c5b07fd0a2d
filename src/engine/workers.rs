//! Keeps leases alive while a handler blocks one worker of a multi-threaded runtime.
//!
//! That stops more than the handler. The worker may be the one that polled the runtime's timers and
//! sockets, and no sleeping worker takes over until something wakes it. And the task that the worker
//! spawned or woke last waits in a slot from which no other worker steals.

use std::{pin::pin, thread, time::Duration};

use futures_util::{FutureExt, future::poll_immediate};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    time::sleep,
};

/// Calls `tick` after each `period`, in the runtime's context, until it returns false. Meanwhile the
/// runtime's timers and sockets stand still for `longest_stall` at most, if any worker is free.
pub(super) fn repeat(
    period: Duration,
    longest_stall: Duration,
    tick: impl Fn() -> bool + Clone + Send + 'static,
) {
    if has_workers() {
        let (runtime, tick) = (Handle::current(), tick.clone());
        let wakes = period.div_duration_f64(longest_stall).ceil().max(1.0) as u32;
        let watch = move || {
            let _context = runtime.enter();
            loop {
                for _ in 0..wakes {
                    thread::sleep(period / wakes);
                    // From outside the runtime, this wakes a worker.
                    if let Some(Err(_has_shut_down)) = runtime.spawn(async {}).now_or_never() {
                        return;
                    }
                }
                if !tick() {
                    return;
                }
            }
        };
        let builder = thread::Builder::new().name("idempotency".to_owned());
        match builder.spawn(watch) {
            Ok(_) => return,
            Err(error) => tracing::warn!(%error, "could not start the thread that renews leases"),
        }
    }
    tokio::spawn(async move {
        sleep(period).await;
        while tick() {
            sleep(period).await;
        }
    });
}

/// [`unparked`](crate::unparked::unparked), also if the caller's task goes on to block its thread.
pub(super) fn unparked<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    let future = crate::unparked::unparked(future);
    async move {
        let mut future = pin!(future);
        if let Some(output) = poll_immediate(&mut future).await {
            return output;
        }
        share_last_task();
        future.await
    }
}

/// Pushes the task that was spawned last out of this worker's slot.
pub(super) fn share_last_task() {
    if has_workers() {
        tokio::spawn(async {});
    }
}

/// On one thread nothing else could run, and the clock may be a test's.
fn has_workers() -> bool {
    Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread
}
