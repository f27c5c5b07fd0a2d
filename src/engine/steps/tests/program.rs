//! A handler as a tree of steps, and what running it means.

use futures_util::{
    FutureExt,
    future::{Either, LocalBoxFuture, join, select, try_join},
};
use rand::RngExt;

use super::{Rng, link::Link, world::World};
use crate::{Once, Step, StepError, Steps};

/// Numbers a step, and the choice that follows it. Those of undo steps come last.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) struct Program {
    forward: Node,
    /// What it does when it is overdue.
    pub(super) undo: Option<Node>,
    /// How many numbers it uses.
    steps: usize,
}

#[derive(Debug)]
pub(super) enum Node {
    Run(Id),
    Transaction(Id),
    /// A `once` step whose outcome it must know.
    Known(Id),
    /// A step with another inside, which is a mistake.
    Nested(Id, Id),
    /// A step that gives no answer may have had its effect, so this fallback must never run.
    Caught(Id, Box<Node>),
    /// Goes on by the step's result, which is a new one under each key.
    Branch(Id, Pair),
    /// Goes on by whether a `once` step is unknown.
    Once(Id, Pair),
    Sequence(Pair),
    Join(Pair),
    TryJoin(Pair),
    Race {
        id: Id,
        rivals: Pair,
        /// What follows for each winner.
        then: Pair,
        /// The loser is not dropped until that is over, but is no longer polled.
        parks_loser: bool,
    },
}

type Pair = Box<[Node; 2]>;

/// A version of the handler.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Deploy {
    First,
    /// Every step has a new name, and says so.
    Renamed,
    /// It no longer says so.
    CleanedUp,
    /// This step has a name that it never had.
    Undeclared(Id),
    /// It is sold out, and answers before its steps.
    AnswersEarly,
}

pub(super) enum Failure {
    Step(StepError),
    Provider,
}

pub(super) struct Handler<'a> {
    pub(super) program: &'a Program,
    pub(super) world: &'a World,
    pub(super) link: &'a Link,
    pub(super) deploy: Deploy,
    /// The correct version that `deploy` is made from.
    pub(super) usual: Deploy,
}

impl From<StepError> for Failure {
    fn from(error: StepError) -> Self {
        Self::Step(error)
    }
}

impl Deploy {
    pub(super) fn is_correct(self) -> bool {
        matches!(self, Self::First | Self::Renamed | Self::CleanedUp)
    }
}

impl Program {
    pub(super) fn generate(rng: &mut Rng) -> Self {
        let mut steps = 0;
        let forward = Node::generate(rng, &mut steps, 3, false);
        let undo = (rng.random_bool(0.8)).then(|| Node::generate(rng, &mut steps, 2, true));
        Self {
            forward,
            undo,
            steps,
        }
    }
}

impl Node {
    fn generate(rng: &mut Rng, next: &mut Id, depth: u32, is_undo: bool) -> Self {
        let (id, kind) = (
            *next,
            rng.random_range(if depth == 0 { 0..20 } else { 16..60 }),
        );
        let parks_loser = rng.random();
        *next += 1 + usize::from(kind == 1);
        let mut node = |less| Self::generate(rng, next, depth.saturating_sub(less), is_undo);
        let mut pair = |less| Box::new([node(less), node(less)]);
        match kind {
            0 if !is_undo => Self::Known(id),
            1 if !is_undo && parks_loser => Self::Nested(id, id + 1),
            0..14 | 18..20 => Self::Run(id),
            14..18 => Self::Transaction(id),
            20..23 => Self::Caught(id, Box::new(node(2))),
            23..27 => Self::Branch(id, pair(1)),
            27..35 => Self::Once(id, pair(2)),
            35..43 => Self::Sequence(pair(1)),
            43..47 => Self::Join(pair(1)),
            47..52 => Self::TryJoin(pair(1)),
            _ => Self::Race {
                id,
                rivals: pair(1),
                then: pair(2),
                parks_loser,
            },
        }
    }
}

/// Where a node runs.
#[derive(Clone)]
pub(super) struct Place {
    steps: Steps,
    pub(super) is_undo: bool,
    /// The way that each choice above it went.
    pub(super) choices: Vec<(Id, usize)>,
}

impl Place {
    fn after(&self, choice: Id, way: usize) -> Self {
        let mut place = self.clone();
        place.choices.push((choice, way));
        place
    }
}

impl Handler<'_> {
    pub(super) async fn handle(&self, steps: &Steps) -> Result<(), Failure> {
        if self.deploy == Deploy::AnswersEarly {
            return Ok(());
        }
        for id in (0..self.program.steps).filter(|_| self.usual == Deploy::Renamed) {
            for steps in [steps, &steps.undo()] {
                steps.renamed(&format!("old {id}"), &format!("new {id}"));
            }
        }
        let place = |steps, is_undo| Place {
            steps,
            is_undo,
            choices: Vec::new(),
        };
        match self
            .run(&self.program.forward, place(steps.clone(), false))
            .await
        {
            Err(Failure::Step(error)) if error.is_overdue() => {
                self.world.was_overdue.set(true);
                let undo = self.program.undo.as_ref().ok_or(error)?;
                self.run(undo, place(steps.undo(), true)).await?;
            }
            other => other?,
        }
        // It can still fail after its last step.
        self.world.answers()
    }

    fn run<'a>(&'a self, node: &'a Node, at: Place) -> LocalBoxFuture<'a, Result<(), Failure>> {
        async move {
            let both = |[a, b]: &'a [Node; 2]| (self.run(a, at.clone()), self.run(b, at.clone()));
            let (id, ways, way) = match node {
                Node::Run(id) => return self.run_step(*id, &at).await.map(drop),
                Node::Transaction(id) => return self.transaction(*id, &at).await,
                Node::Known(id) => {
                    let known = self.once(*id, &at).await?.known();
                    return Ok(known.inspect_err(|_| self.world.needed_to_know.set(true))?);
                }
                Node::Nested(outer, inner) => {
                    let work = async |_| {
                        self.world.nests(*inner);
                        self.run_step(*inner, &at).await
                    };
                    return at.steps.run(&self.name(*outer), work).await.map(drop);
                }
                Node::Caught(id, fallback) => {
                    return match self.run_step(*id, &at.after(*id, 0)).await {
                        Err(Failure::Provider) => self.run(fallback, at.after(*id, 1)).await,
                        other => other.map(drop),
                    };
                }
                Node::Branch(id, ways) => (id, ways, self.run_step(*id, &at).await?),
                Node::Once(id, ways) => (
                    id,
                    ways,
                    usize::from(self.once(*id, &at).await? == Once::Unknown),
                ),
                Node::Sequence(pair) => {
                    let (first, second) = both(pair);
                    first.await?;
                    return second.await;
                }
                Node::Join(pair) => {
                    let (a, b) = both(pair);
                    let (a, b) = join(a, b).await;
                    return a.and(b);
                }
                Node::TryJoin(pair) => {
                    let (a, b) = both(pair);
                    return try_join(a, b).await.map(drop);
                }
                Node::Race {
                    id,
                    rivals,
                    then,
                    parks_loser,
                } => {
                    // As with `select!`, either may be polled first.
                    let first = usize::from(self.world.chance(0.5));
                    let [a, b] = [first, 1 - first].map(|it| self.run(&rivals[it], at.clone()));
                    let (way, won, loser) = match select(a, b).await {
                        Either::Left((won, loser)) => (first, won, loser),
                        Either::Right((won, loser)) => (1 - first, won, loser),
                    };
                    let _parked = parks_loser.then_some(loser);
                    won?;
                    return self.run(&then[way], at.after(*id, way)).await;
                }
            };
            self.run(&ways[way], at.after(*id, way)).await
        }
        .boxed_local()
    }

    fn name(&self, id: Id) -> String {
        self.world.asks(id);
        match self.usual {
            _ if self.deploy == Deploy::Undeclared(id) => format!("other {id}"),
            Deploy::First => format!("old {id}"),
            _ => format!("new {id}"),
        }
    }

    async fn run_step(&self, id: Id, at: &Place) -> Result<usize, Failure> {
        let work = |step| self.call(id, at, step, true);
        at.steps.run(&self.name(id), work).await
    }

    async fn once(&self, id: Id, at: &Place) -> Result<Once<()>, Failure> {
        let work = async |step| self.call(id, at, step, false).await.map(drop);
        let once = at.steps.once(&self.name(id), work).await?;
        if once == Once::Unknown {
            self.world.is_unknown(id);
        }
        Ok(once)
    }

    async fn call(&self, id: Id, at: &Place, step: Step, has_key: bool) -> Result<usize, Failure> {
        (self.world.answers()).inspect_err(|_| step.nothing_happened())?;
        self.world.begins(id, step.is_repeat());
        self.link.pause().await;
        let result = self.world.effect(id, has_key.then(|| step.key()), at);
        self.link.pause().await;
        self.world.answers().map(|()| result)
    }

    async fn transaction(&self, id: Id, at: &Place) -> Result<(), Failure> {
        let work = async |step: Step| {
            self.link.pause().await;
            let result = step.result(())?;
            self.link.pause().await;
            self.world.answers()?;
            self.link.commit(result.parameter());
            self.world.effect(id, None, at);
            self.link.pause().await;
            self.world.answers().map(|()| result)
        };
        at.steps.transaction(&self.name(id), work).await
    }
}
