//! The world outside the layer. Each effect names the request whose handler caused it.

/// An order's id is the request that wrote it, so a second attempt's order has another.
pub(crate) type Order = usize;

#[derive(Default)]
pub(crate) struct Shop {
    /// Those whose transactions committed.
    pub(crate) orders: Vec<Order>,
    /// Every call to the payment provider. A charge's id is the place of the call that made it.
    pub(crate) payments: Vec<Payment>,
    pub(crate) receipts: Vec<usize>,
    /// Each time a step's closure was called.
    pub(crate) started: Vec<(usize, &'static str)>,
}

pub(crate) struct Payment {
    pub(crate) request: usize,
    pub(crate) provider_key: String,
    pub(crate) order: Order,
    /// Whether it moved money, rather than being replayed or refused.
    pub(crate) is_charge: bool,
}

impl Shop {
    /// As Stripe does: a known key replays its charge, and is refused with other parameters.
    pub(crate) fn charge(
        &mut self,
        request: usize,
        provider_key: &str,
        order: Order,
    ) -> Option<usize> {
        let first = (self.payments.iter()).position(|call| call.provider_key == provider_key);
        let id = first.unwrap_or(self.payments.len());
        self.payments.push(Payment {
            request,
            provider_key: provider_key.to_owned(),
            order,
            is_charge: first.is_none(),
        });
        (self.payments[id].order == order).then_some(id)
    }
}

/// The body of a success.
pub(crate) fn confirmation(order: Order, charge: usize, is_mailed: bool) -> String {
    format!("order {order}, charge {charge}, mailed {is_mailed}")
}
