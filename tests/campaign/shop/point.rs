//! The places at which a checkout can be interrupted. The shop and its tests share this file.

use serde::{Deserialize, Serialize};

/// "After" one step is also "before" the next. The others are inside a step's closure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Point {
    BeforeOrder,
    OrderStarted,
    OrderWritten,
    /// On PostgreSQL only: after the step's statement, and before the commit.
    OrderUncommitted,
    /// On PostgreSQL only.
    OrderCommitted,
    AfterOrder,
    ChargeStarted,
    ChargeMade,
    AfterCharge,
    ReceiptStarted,
    ReceiptSent,
    AfterReceipt,
}

impl Point {
    /// In the order in which a checkout passes them.
    pub(crate) const ALL: [Self; 12] = [
        Self::BeforeOrder,
        Self::OrderStarted,
        Self::OrderWritten,
        Self::OrderUncommitted,
        Self::OrderCommitted,
        Self::AfterOrder,
        Self::ChargeStarted,
        Self::ChargeMade,
        Self::AfterCharge,
        Self::ReceiptStarted,
        Self::ReceiptSent,
        Self::AfterReceipt,
    ];
}

/// What the shop tells a test that directs it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub(crate) amount: u64,
    pub(crate) attempt: u32,
    pub(crate) point: Point,
}

/// The test's answer, which it may hold back.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Direction {
    GoOn,
    Panic,
    Fail,
}
