//! The campaign's tables, and which findings fail it.

use std::{collections::BTreeMap, fmt};

use comfy_table::{Table, presets::ASCII_MARKDOWN};

use crate::{arena::Outcome, plan::Data, verdict::Finding};

const COLUMNS: [(&str, Finding); 7] = [
    ("Ran twice", Finding::Duplicate),
    ("Response lost", Finding::LostResponse),
    ("Refused, never ran", Finding::RefusedWithoutRun),
    ("Wrong answer", Finding::WrongAnswer),
    ("Stalled", Finding::Stalled),
    ("Unknown", Finding::Unknown),
    ("Unknown, then answered", Finding::Recovered),
];

pub(crate) struct Report(pub(crate) Vec<Outcome>);

impl Report {
    pub(crate) fn faults(&self) -> usize {
        self.0.iter().flat_map(|arena| arena.faults.values()).sum()
    }

    pub(crate) fn keys(&self) -> usize {
        self.0.iter().map(|arena| arena.verdict.keys).sum()
    }

    /// A few examples of each.
    pub(crate) fn broken_promises(&self) -> Vec<String> {
        let mut broken = Vec::new();
        for Outcome { plan, verdict, .. } in &self.0 {
            let mut forbidden = vec![Finding::WrongAnswer, Finding::Stalled];
            if plan.data == Data::Kept {
                forbidden.extend([
                    Finding::Duplicate,
                    Finding::LostResponse,
                    Finding::RefusedWithoutRun,
                ]);
            }
            for finding in forbidden {
                let examples = verdict.keys_with(finding).iter().take(5);
                broken.extend(examples.map(|key| format!("{}: {finding:?}: {key}", plan.name)));
            }
            for finding in [Finding::Duplicate, Finding::LostResponse] {
                if plan.data == Data::Lost && verdict.keys_with(finding).is_empty() {
                    broken.push(format!("{}: the campaign missed {finding:?}", plan.name));
                }
            }
        }
        broken
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        let header = ["Arena", "Faults", "Keys", "Requests"].into_iter();
        table.load_style(ASCII_MARKDOWN);
        table.set_header(
            header
                .chain(COLUMNS.map(|(title, _)| title))
                .chain(["Longest wait"]),
        );
        let mut kinds = BTreeMap::<_, usize>::new();
        for Outcome {
            plan,
            faults,
            verdict,
            longest_wait,
        } in &self.0
        {
            let counts = [faults.values().sum(), verdict.keys, verdict.requests].into_iter();
            let counts = counts.chain(COLUMNS.map(|(_, finding)| verdict.keys_with(finding).len()));
            let longest_wait = format!("{} s", longest_wait.as_secs());
            let cells = counts.map(|count| count.to_string()).chain([longest_wait]);
            table.add_row([plan.name.to_owned()].into_iter().chain(cells));
            for (kind, count) in faults {
                *kinds.entry(kind).or_default() += count;
            }
        }
        writeln!(f, "{table}\n")?;
        write!(
            f,
            "{} keys and {} faults: {kinds:?}",
            self.keys(),
            self.faults()
        )
    }
}
