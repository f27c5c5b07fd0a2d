//! A resumable handler that writes an order, charges a card and sends a receipt.

#[cfg(all(feature = "postgres", feature = "testkit"))]
pub(crate) mod database;
#[cfg(all(feature = "postgres", feature = "testkit"))]
pub(crate) mod handler;
pub(crate) mod script;
pub(crate) mod shop;
