//! A trainer among several processes: the check of where they start, and saving, which the first does for all.

use super::Trainer;
use crate::Result;
use crate::params::{Form, PIECE, Parameter, rows_and_width};
use crate::plan::fact;
use crate::weights::{Content, Held};

/// What the first process asks the others for: a parameter's index, and which of its moments. `None` ends that.
type Request = Option<(usize, usize)>;

impl Trainer {
    /// Fails unless every process starts from the same weights, at the same step.
    pub(super) fn agree_on_start(&self) -> Result<()> {
        let processes = self.processes();
        if processes.count() == 1 {
            return Ok(());
        }
        let frozen = self.model.frozen_weights.as_ref().map(|all| all.crc32);
        let mut facts = vec![
            fact("the step to resume from", self.steps()),
            fact("the checksum of the frozen weights", frozen),
        ];
        for (parameter, declared) in self.model.store.parameters.iter() {
            // The checksum above has these.
            let is_covered = frozen.is_some() && !declared.is_in_adapter;
            let weight = self.model.store.weight(parameter);
            let mut checksum = crc32fast::Hasher::new();
            for piece in weight.pieces().filter(|_| !is_covered) {
                checksum.update(&weight.bytes(piece)?);
            }
            facts.push(fact(&format!("the checksum of `{}`", declared.name), checksum.finalize()));
        }
        processes.agree(&facts)
    }

    /// Calls `work` in the first process alone, which may [`Self::save`]. Every process must call this.
    pub fn in_first_process<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let processes = self.processes();
        processes.together(|| {
            if processes.is_first() {
                let result = work()?;
                return processes.value_of_first::<Request>(None).map(|_| Some(result));
            }
            while let Some((index, moment)) = processes.value_of_first::<Request>(None)? {
                if let Some((parameter, _)) = self.model.store.parameters.iter().nth(index) {
                    self.pass_moment(parameter, moment, &mut |_| Ok(()))?;
                }
            }
            Ok(None)
        })
    }

    /// A moment that is divided, for the first process to write whole.
    pub(super) fn gathered_moment(&self, parameter: Parameter, moment: usize) -> Content<'_> {
        let stream = move |write: &mut dyn FnMut(&[u8]) -> Result<()>| {
            self.processes().value_of_first::<Request>(Some((parameter.index(), moment)))?;
            self.pass_moment(parameter, moment, write)
        };
        Content(Held::Streamed {
            dims: &self.model.store.parameters[parameter].dims,
            stream: Box::new(stream),
        })
    }

    /// Shows `write` each process's rows in turn, a piece at a time.
    fn pass_moment(
        &self,
        parameter: Parameter,
        moment: usize,
        write: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let processes = self.processes();
        let [rows, width] = rows_and_width(&self.model.store.parameters[parameter].dims);
        for owner in processes.share().all() {
            let own = self.model.moments.of(parameter)[moment].filter(|_| owner == processes.share());
            let elements = owner.of(rows).len() * width;
            for start in (0..elements).step_by(PIECE) {
                let piece = start..elements.min(start + PIECE);
                let room = || Ok(vec![0; Form::F32.bytes(&[piece.len()]) as usize]);
                let mut bytes = own.map_or_else(room, |own| own.bytes(piece.clone()))?;
                processes.copy_from(owner.rank, &mut bytes)?;
                write(&bytes)?;
            }
        }
        Ok(())
    }
}
