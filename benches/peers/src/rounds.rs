/// One case's figures, in each round.
pub struct Rounds<const FIGURES: usize>(Vec<[f64; FIGURES]>);

impl<const FIGURES: usize> Rounds<FIGURES> {
    pub fn median(&self, figure: usize) -> f64 {
        median(self.0.iter().map(|round| round[figure]).collect())
    }

    /// The median of each round's ratio, which a machine that changes its speed affects least.
    pub fn ratio_to(&self, other: &Self, figure: usize) -> f64 {
        let pairs = self.0.iter().zip(&other.0);
        median(
            pairs
                .map(|(own, other)| own[figure] / other[figure])
                .collect(),
        )
    }
}

/// Measures every case in turn, round after round, so that noise falls on all alike.
pub async fn in_rounds<Case, const CASES: usize, const FIGURES: usize>(
    rounds: usize,
    cases: [Case; CASES],
    mut measure: impl AsyncFnMut(&Case) -> [f64; FIGURES],
) -> [Rounds<FIGURES>; CASES] {
    let mut samples = [const { Vec::new() }; CASES];
    for round in 0..rounds {
        for turn in 0..CASES {
            let case = (round + turn) % CASES;
            samples[case].push(measure(&cases[case]).await);
        }
    }
    samples.map(Rounds)
}

/// Each case's medians from [`in_rounds`].
pub async fn interleaved<Case, const CASES: usize, const FIGURES: usize>(
    rounds: usize,
    cases: [Case; CASES],
    measure: impl AsyncFnMut(&Case) -> [f64; FIGURES],
) -> [[f64; FIGURES]; CASES] {
    let cases = in_rounds(rounds, cases, measure).await;
    cases.map(|rounds| std::array::from_fn(|figure| rounds.median(figure)))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
