//! The handler: one step of each kind, interrupted as its script says.

use std::{future::pending, io, panic::resume_unwind};

use http::Response;
use tokio::time::timeout;
use tower_idempotency::{Once, StepError, Steps, store::StoreError};

use super::{
    script::{Mishap, OnStepError, Point, Script},
    shop::confirmation,
};
use crate::{
    app::{Body, PlannedPanic, finish, wait, whole},
    fence::Fenced,
    link::{Effect, Link},
    plan::{Action, LOCK_TIMEOUT, ms},
};

pub(crate) struct Checkout {
    pub(crate) link: Link,
    pub(crate) request: usize,
    pub(crate) script: Script,
}

enum Failure {
    Step,
    Error,
    Status(u16),
}

impl From<StepError> for Failure {
    fn from(_: StepError) -> Self {
        Self::Step
    }
}

/// The deadline of the handler's own driver.
async fn in_time<T>(call: impl Future<Output = Result<T, StoreError>>) -> Result<T, Failure> {
    let answer = timeout(ms(LOCK_TIMEOUT), call).await;
    answer.ok().and_then(Result::ok).ok_or(Failure::Error)
}

impl Checkout {
    pub(crate) async fn handle(self, steps: Steps) -> io::Result<Response<Body>> {
        let ended = self.take(&steps).await;
        finish(&self.link.log, self.request);
        let (status, body) = match (ended, self.script.on_step_error) {
            (Ok(body), _) => (201, body),
            (Err(Failure::Status(status)), _) => (status, String::new()),
            (Err(Failure::Step), OnStepError::Answers503) => (503, String::new()),
            (Err(Failure::Step), OnStepError::Lies) => {
                self.link
                    .log
                    .lock()
                    .saw("success claimed after a step error");
                (201, "a lie".into())
            }
            (Err(_), _) => return Err(io::ErrorKind::Other.into()),
        };
        let head = Response::builder().status(status);
        Ok(head
            .header("author", self.request)
            .body(whole(body))
            .unwrap())
    }

    async fn take(&self, steps: &Steps) -> Result<String, Failure> {
        let (log, request) = (&self.link.log, self.request);

        self.pass(Point::BeforeOrder).await?;
        let order = steps.transaction("order", async |step| {
            self.start("order");
            let result = step.result(request)?;
            self.pass(Point::BeforeFence).await?;
            let fenced = in_time(Fenced::execute(&self.link, result.parameter())).await?;
            let fenced = fenced.ok_or(Failure::Error)?;
            self.pass(Point::BeforeCommit).await?;
            in_time(fenced.commit(Effect::Order(request))).await?;
            self.pass(Point::AfterCommit).await?;
            Ok::<_, Failure>(result)
        });
        let order = order.await?;

        self.pass(Point::BeforeCharge).await?;
        let charge = steps.run("charge", async |step| {
            self.start("charge");
            self.pass(Point::BeforeProvider).await?;
            let charge = log.lock().shop.charge(request, step.key(), order);
            self.pass(Point::AfterProvider).await?;
            charge.ok_or(Failure::Status(502))
        });
        let charge = charge.await?;

        self.pass(Point::BeforeReceipt).await?;
        let receipt = steps.once("receipt", async |_| {
            self.start("receipt");
            self.pass(Point::BeforeMail).await?;
            log.lock().shop.receipts.push(request);
            self.pass(Point::AfterMail).await
        });
        let is_mailed = receipt.await? == Once::Done(());

        self.pass(Point::AtEnd).await?;
        Ok(confirmation(order, charge, is_mailed))
    }

    fn start(&self, step: &'static str) {
        let (mut history, request) = (self.link.log.lock(), self.request);
        history.note(format_args!("request {request} STARTS step {step}"));
        history.shop.started.push((request, step));
    }

    async fn pass(&self, point: Point) -> Result<(), Failure> {
        if let Some((_, mishap)) = self.script.mishap.filter(|(at, _)| *at == point) {
            self.meet(mishap).await?;
        }
        wait(self.script.pause_at(point)).await;
        Ok(())
    }

    async fn meet(&self, mishap: Mishap) -> Result<(), Failure> {
        let Self { link, request, .. } = self;
        (link.log.lock()).note(format_args!("request {request} meets {mishap:?}"));
        let strike = |action| link.log.lock().strikes.push((link.life, action));
        match mishap {
            Mishap::Errs => Err(Failure::Error),
            Mishap::Answers(status) => Err(Failure::Status(status)),
            Mishap::Panics => {
                finish(&link.log, *request);
                resume_unwind(Box::new(PlannedPanic))
            }
            Mishap::Hangs => pending().await,
            Mishap::Crashes => {
                strike(Action::Crash);
                pending().await
            }
            // The handler goes on to its next wait, so the freeze can catch a store call on its way.
            Mishap::Freezes(span) => {
                strike(Action::Pause(span));
                Ok(())
            }
        }
    }
}
