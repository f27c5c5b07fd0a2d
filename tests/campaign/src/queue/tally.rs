//! Compares what became of each message with its side effects.

use tower_idempotency::ErrorCode;

use super::note::Note;

/// What became of one message's two copies.
#[derive(Clone, Debug, Default)]
struct Fate {
    /// The id of each side effect.
    effects: Vec<u64>,
    /// What each acknowledged delivery was told.
    results: Vec<Option<u64>>,
    dead_letters: Vec<String>,
    was_resumed: bool,
    met_a_running_job: bool,
}

/// Counts of messages. The first five are disjoint, and add up to all of them.
#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) once: usize,
    pub(super) unknown_with_effect: usize,
    pub(super) unknown_without_effect: usize,
    pub(super) ran_twice: usize,
    /// No effect, and no report of that.
    pub(super) lost: usize,
    /// A result that no effect has, or a dead letter that is not `outcome_unknown`.
    pub(super) wrong_answer: usize,
    pub(super) resumed: usize,
    pub(super) met_a_running_job: usize,
}

impl Tally {
    pub(super) fn count(keys: usize, notes: Vec<Note>, dead_letters: Vec<(u64, String)>) -> Self {
        let mut fates = vec![Fate::default(); keys];
        for note in notes {
            match note {
                Note::Effect { key, id } => fates[key as usize].effects.push(id),
                Note::Acknowledged { key, result } => fates[key as usize].results.push(result),
                Note::Resumed { key } => fates[key as usize].was_resumed = true,
                Note::Left { key, reason } if reason == ErrorCode::RequestInProgress.as_str() => {
                    fates[key as usize].met_a_running_job = true;
                }
                // Only the queue's own dead letters count as reports.
                Note::Ready | Note::Left { .. } | Note::DeadLettered { .. } => {}
            }
        }
        for (key, reason) in dead_letters {
            fates[key as usize].dead_letters.push(reason);
        }
        let mut tally = Self::default();
        fates.iter().for_each(|fate| tally.add(fate));
        tally
    }

    pub(super) fn unknown(&self) -> usize {
        self.unknown_with_effect + self.unknown_without_effect
    }

    fn add(&mut self, fate: &Fate) {
        let is_unknown = |reason: &String| reason == ErrorCode::OutcomeUnknown.as_str();
        *match (fate.effects.len(), fate.dead_letters.iter().any(is_unknown)) {
            (0, false) => &mut self.lost,
            (0, true) => &mut self.unknown_without_effect,
            (1, false) => &mut self.once,
            (1, true) => &mut self.unknown_with_effect,
            _ => &mut self.ran_twice,
        } += 1;
        let is_an_effect =
            |result: &Option<u64>| result.is_some_and(|id| fate.effects.contains(&id));
        let is_right =
            fate.results.iter().all(is_an_effect) && fate.dead_letters.iter().all(is_unknown);
        self.wrong_answer += usize::from(!is_right);
        self.resumed += usize::from(fate.was_resumed);
        self.met_a_running_job += usize::from(fate.met_a_running_job);
    }
}
