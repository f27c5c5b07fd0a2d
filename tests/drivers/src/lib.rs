#![doc = include_str!("../../../docs/step-transactions.md")]
