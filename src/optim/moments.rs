//! The optimizer's state, and the update.

use std::collections::BTreeMap;

use candle_core::DType;

use super::Optimizer;
use super::groups::Rules;
use crate::autograd::{
    Form, Gradients, Grouping, Holding, Item, Parameter, Piece, Placed, Placement, Store, rows_and_width,
};
use crate::ops::quantise::{BLOCK, Code, Encode, Slab};
use crate::ops::transfer::Place;
use crate::ops::update::{Rule, Slot, Update};
use crate::ops::{Array, Backend};
use crate::random::Key;
use crate::{OptimizerState, Result};

/// A smaller parameter's state stays in f32, where it takes next to nothing.
const LEAST_QUANTISED: usize = 4096;

/// The first and second moment of each trained parameter, where its rule has them.
pub(crate) struct Moments(BTreeMap<Parameter, [Option<Placed>; 2]>);

/// Some rows of a weight or a moment, while they are updated.
struct Open<'a> {
    placed: &'a Placed,
    held: Slab,
    /// In f32, if they are held otherwise.
    decoded: Option<Array>,
}

impl<'a> Open<'a> {
    fn new(placed: &'a Placed, piece: &Piece, backend: &Backend) -> Result<Self> {
        let held = placed.fetch(piece.rows.clone())?;
        let decoded = held.code.map(|_| backend.decode(held.clone(), DType::F32)).transpose()?;
        Ok(Self { placed, held, decoded })
    }

    fn values(&self) -> &Array {
        self.decoded.as_ref().unwrap_or(&self.held.array)
    }

    fn close(self, piece: &Piece, backend: &Backend, key: Key) -> Result<()> {
        if let Some((code, from)) = self.held.code.zip(self.decoded) {
            let noise = key.child(piece.rows.start as u64).bits(code as u64) as u32;
            backend.run(Encode { code, noise, from: &from, to: &self.held.array })?;
        }
        self.placed.put_back(piece.rows.clone(), self.held.array)
    }
}

/// A GPU takes one call for each rule.
fn by_rule<'a>(slots: impl Iterator<Item = (Rule, Slot<'a>)>) -> Vec<(Rule, Vec<Slot<'a>>)> {
    let mut all: Vec<(Rule, Vec<Slot>)> = Vec::new();
    for (rule, slot) in slots {
        match all.iter_mut().find(|alike| alike.0 == rule) {
            Some(alike) => alike.1.push(slot),
            None => all.push((rule, vec![slot])),
        }
    }
    all
}

impl Moments {
    /// How each moment of a parameter of `dims` is held, if the optimizer has it.
    pub(crate) fn forms(optimizer: &Optimizer, dims: &[usize]) -> [Option<Form>; 2] {
        let [rows, width] = rows_and_width(dims);
        let is_large = width >= BLOCK && rows.saturating_mul(width) >= LEAST_QUANTISED;
        let form = |code| {
            if is_large && optimizer.state == OptimizerState::Int8 {
                Form::Quantised(code)
            } else {
                Form::F32
            }
        };
        let [has_first, has_second] = optimizer.has_moments();
        [has_first.then(|| form(Code::FirstMoment)), has_second.then(|| form(Code::SecondMoment))]
    }

    /// All zeros, and all there from the start, so that the second step is no larger than the first.
    pub(crate) fn new(optimizer: &Optimizer, store: &Store) -> Result<Self> {
        let mut moments = BTreeMap::new();
        for (parameter, declared) in store.parameters.iter().filter(|entry| store.is_trained(entry.0)) {
            let item = Item(parameter, Holding::Moments);
            let zeros =
                |form| Placed::new(&store.transfers, item, &declared.dims, form, store.place_of(item));
            let [first, second] = Self::forms(optimizer, &declared.dims).map(|form| form.map(zeros));
            moments.insert(parameter, [first.transpose()?, second.transpose()?]);
        }
        Ok(Self(moments))
    }

    pub(crate) fn of(&self, parameter: Parameter) -> [Option<&Placed>; 2] {
        self.0.get(&parameter).map_or([None, None], |moments| moments.each_ref().map(Option::as_ref))
    }

    fn all(&self) -> impl Iterator<Item = (Parameter, &Placed)> {
        self.0
            .iter()
            .flat_map(|(&parameter, both)| both.iter().flatten().map(move |placed| (parameter, placed)))
    }

    /// Moves this state and the `store`'s to where `placement` has them. What leaves the device goes first.
    pub(crate) fn arrange(&self, store: &Store, placement: &Placement) -> Result<()> {
        store.arrange(placement, &|inwards| {
            self.all().try_for_each(|(parameter, placed)| {
                let place = placement.of(Item(parameter, Holding::Moments));
                if (place == Place::Device) == inwards {
                    placed.move_to(place, placed.form())
                } else {
                    Ok(())
                }
            })
        })
    }

    /// As [`Self::update_each`], with one `rule` for all.
    pub(crate) fn update(
        &self,
        rule: Rule,
        updates: u64,
        store: &Store,
        gradients: &Gradients,
    ) -> Result<()> {
        self.update_each(&Rules::all(rule), updates, store, gradients)
    }

    /// Applies `rules`, a few slabs at a time. `updates` decides how quantised moments are rounded.
    pub(crate) fn update_each(
        &self,
        rules: &Rules,
        updates: u64,
        store: &Store,
        gradients: &Gradients,
    ) -> Result<()> {
        let backend = store.backend();
        let is_in_place = !store.offloads() && self.all().all(|(_, placed)| placed.form() == Form::F32);
        // A warm-up need not wear the disk.
        let is_kept = !rules.change_nothing() || backend.is_sizing();
        gradients.visit(
            store,
            if is_in_place { Grouping::AllAtOnce } else { Grouping::BySlab },
            |pieces| {
                let open = |piece: &Piece| {
                    let weight = Open::new(store.weight(piece.parameter), piece, backend)?;
                    let [first, second] =
                        self.of(piece.parameter).map(|all| all.map(|all| Open::new(all, piece, backend)));
                    Ok((weight, first.transpose()?, second.transpose()?))
                };
                let states = pieces.iter().map(open).collect::<Result<Vec<_>>>()?;
                let slots = pieces.iter().zip(&states).map(|(piece, (weight, first, second))| Slot {
                    weight: weight.values(),
                    gradient: &piece.gradient,
                    first: first.as_ref().map(Open::values),
                    second: second.as_ref().map(Open::values),
                });
                for (rule, slots) in by_rule(pieces.iter().map(|piece| rules.of(piece.parameter)).zip(slots))
                {
                    backend.run_on_each(&slots, |slots| Update { rule, slots })?;
                }
                for (piece, (weight, first, second)) in pieces.iter().zip(states).filter(|_| is_kept) {
                    let key = Key::new(updates).child(Item(piece.parameter, Holding::Moments).owner() as u64);
                    [weight]
                        .into_iter()
                        .chain(first)
                        .chain(second)
                        .try_for_each(|open| open.close(piece, backend, key))?;
                }
                Ok(())
            },
        )?;
        store.transfers.flush()
    }
}
