use std::fmt;

/// The rules that a store broke. It prints each with its fault and the calls that led there.
#[derive(thiserror::Error)]
pub struct Violations(Vec<Violation>);

pub(super) struct Violation {
    pub(super) rule: &'static str,
    pub(super) fault: String,
    pub(super) last_calls: Vec<String>,
}

impl Violations {
    pub(super) fn of(found: Vec<Violation>) -> Result<(), Self> {
        if found.is_empty() {
            Ok(())
        } else {
            Err(Self(found))
        }
    }

    /// The name of each broken rule, such as `one_of_many_writes_of_an_absent_key_wins`.
    ///
    /// Later versions may add rules and rename them.
    pub fn rules(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|violation| violation.rule)
    }
}

impl fmt::Display for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "the store broke {} of the rules", self.0.len())?;
        for violation in &self.0 {
            writeln!(f, "\nrule `{}`", violation.rule)?;
            for call in &violation.last_calls {
                writeln!(f, "    {call}")?;
            }
            writeln!(f, "  {}", violation.fault)?;
        }
        Ok(())
    }
}

// `unwrap` prints this form, so it is the readable one.
impl fmt::Debug for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
