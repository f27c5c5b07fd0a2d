//! The providers, which see every effect and say what is wrong.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::RngExt;
use tokio::time::Instant;

use super::{
    Rng,
    program::{Failure, Id, Place},
};

pub(super) struct World {
    rng: RefCell<Rng>,
    pub(super) failure_rate: Cell<f64>,
    /// How long a provider remembers a key.
    pub(super) memory: Cell<Duration>,
    pub(super) has_crashed: Cell<bool>,
    pub(super) was_overdue: Cell<bool>,
    pub(super) was_held: Cell<bool>,
    pub(super) needed_to_know: Cell<bool>,
    seen: RefCell<Seen>,
}

#[derive(Default)]
struct Seen {
    effects: BTreeMap<Id, Effect>,
    begun: BTreeSet<Id>,
    /// By the latest attempt.
    asked: BTreeSet<Id>,
    /// The steps that were asked for inside another.
    nested: BTreeSet<Id>,
    /// The way that each choice has had effects on.
    choices: BTreeMap<Id, usize>,
    has_undone: bool,
    violation: Option<String>,
}

struct Effect {
    key: Option<String>,
    at: Instant,
    result: usize,
}

impl World {
    pub(super) fn new(rng: Rng) -> Self {
        Self {
            rng: RefCell::new(rng),
            failure_rate: Cell::default(),
            memory: Cell::default(),
            has_crashed: Cell::default(),
            was_overdue: Cell::default(),
            was_held: Cell::default(),
            needed_to_know: Cell::default(),
            seen: RefCell::default(),
        }
    }

    pub(super) fn verdict(&self) -> Result<(), String> {
        self.seen.borrow().violation.clone().map_or(Ok(()), Err)
    }

    pub(super) fn chance(&self, chance: f64) -> bool {
        self.rng.borrow_mut().random_bool(chance)
    }

    pub(super) fn answers(&self) -> Result<(), Failure> {
        (!self.chance(self.failure_rate.get()))
            .then_some(())
            .ok_or(Failure::Provider)
    }

    pub(super) fn begin_attempt(&self, memory: Duration) {
        self.memory.set(memory);
        self.seen.borrow_mut().asked.clear();
    }

    pub(super) fn asks(&self, id: Id) {
        self.seen.borrow_mut().asked.insert(id);
    }

    pub(super) fn nests(&self, id: Id) {
        self.seen.borrow_mut().nested.insert(id);
    }

    /// Whether the handler has made that mistake, and was stopped before it had an effect.
    pub(super) fn was_nested(&self) -> bool {
        let seen = self.seen.borrow();
        seen.nested.iter().any(|id| !seen.effects.contains_key(id))
    }

    pub(super) fn has_undone(&self) -> bool {
        self.seen.borrow().has_undone
    }

    pub(super) fn any_effect(&self, rng: &mut Rng) -> Option<Id> {
        let effects = &self.seen.borrow().effects;
        effects
            .keys()
            .nth(rng.random_range(0..effects.len().max(1)))
            .copied()
    }

    pub(super) fn begins(&self, id: Id, is_repeat: bool) {
        let seen = &mut *self.seen.borrow_mut();
        let is_first = seen.begun.insert(id);
        seen.require(
            is_first || is_repeat,
            id,
            "was not told that it is a repeat",
        );
    }

    pub(super) fn is_unknown(&self, id: Id) {
        let seen = &mut *self.seen.borrow_mut();
        let may_be = seen.begun.contains(&id) || self.has_crashed.get();
        seen.require(may_be, id, "is unknown although it never began");
    }

    /// A provider gives its first result again for a key that it remembers.
    pub(super) fn effect(&self, id: Id, key: Option<&str>, place: &Place) -> usize {
        let seen = &mut *self.seen.borrow_mut();
        seen.require(
            place.is_undo || !seen.has_undone,
            id,
            "went forward after an undo",
        );
        seen.has_undone |= place.is_undo;
        for &(choice, way) in &place.choices {
            let first = *seen.choices.entry(choice).or_insert(way);
            seen.require(way == first, choice, "had effects on both of its ways");
        }
        if let Some(first) = seen.effects.get(&id) {
            let is_remembered = first.at.elapsed() <= self.memory.get();
            let is_replay = key.is_some() && key == first.key.as_deref() && is_remembered;
            let result = first.result;
            seen.require(is_replay, id, "had its effect twice");
            return result;
        }
        let (key, at) = (key.map(str::to_owned), Instant::now());
        let result = usize::from(self.chance(0.5));
        seen.effects.insert(id, Effect { key, at, result });
        result
    }

    /// The latest attempt's answer has been stored.
    pub(super) fn finish(&self) {
        let seen = &mut *self.seen.borrow_mut();
        let buried = seen.effects.keys().find(|id| !seen.asked.contains(id));
        if let Some(&id) = buried {
            seen.require(false, id, "had an effect that the answer knows nothing of");
        }
    }
}

impl Seen {
    fn require(&mut self, holds: bool, id: Id, otherwise: &str) {
        if !holds {
            self.violation
                .get_or_insert(format!("step {id} {otherwise}"));
        }
    }
}
