//! Checks a user's module's gradients against finite differences, since stock Candle cuts or
//! mis-scales some with no error.
//!
//! All its tensors are moved at once, so a sound module takes a handful of passes however many it has.
//! Only if that disagrees are they halved, down to one. The check is in f64 where the module and the
//! budget allow, which is ten times finer.

mod differences;
mod elements;
mod hints;
mod inputs;

use candle_core::DType;

use self::differences::{Audit, Subject};
use self::hints::Fault;
use super::cost::CostModel;
use super::module::Instance;
use super::probe::attempt;
use crate::{Bytes, Error, Result};

/// The first fault among `subjects`. `tell` hears how many more have passed.
fn search<'a>(
    audit: &Audit,
    subjects: &'a [Subject],
    tell: &mut dyn FnMut(usize),
) -> Result<Option<(&'a Subject, Fault)>> {
    if audit.agree(subjects, &mut || tell(0))? {
        tell(subjects.len());
        return Ok(None);
    }
    if let [subject] = subjects {
        let mismatch = audit.mismatch(subject)?;
        tell(1);
        let fault = |slopes| if subject.gradient.is_some() { Fault::Wrong(slopes) } else { Fault::Cut };
        return Ok(mismatch.map(|slopes| (subject, fault(slopes))));
    }
    let (first, second) = subjects.split_at(subjects.len() / 2);
    search(audit, first, tell)?.map_or_else(|| search(audit, second, tell), |found| Ok(Some(found)))
}

/// Takes no more than `room`. `report` is told now and then how many tensors have passed, and of how many.
pub(super) fn run(
    instance: &Instance,
    model: &CostModel,
    room: Bytes,
    report: &dyn Fn(usize, usize),
) -> Result<()> {
    if !model.family.full.gradients().contains(&true) {
        return Ok(());
    }
    let start = |dtype| Audit::new(instance, model, dtype, room);
    let widening = 8 / model.family.full.dtype.size_in_bytes() as u64;
    let has_room = Bytes::new((widening + 1) * model.probed) <= room;
    let wide = if has_room { attempt(|| start(DType::F64).map(Some))? } else { None };
    let (mut audit, subjects) = wide.map_or_else(|| start(DType::F32), Ok)?;
    let is_random = model.unrepeatable && audit.varies()?;

    // A norm comes first, since it also cuts off all that lies before it.
    let mut bare: Vec<&Subject> =
        subjects.iter().filter(|one| one.is_weight && one.gradient.is_none()).collect();
    bare.sort_by_key(|weight| !hints::is_norm(instance, weight.place));
    // Freezing a weight whose gradient is cut would hide the fault, so that is advised only if none is.
    for weight in &bare {
        if is_random || !audit.ignores(weight)? {
            return fail(&audit, weight, Fault::Cut);
        }
    }
    let found = match bare.first() {
        Some(&weight) => Some((weight, Fault::Unused)),
        None if is_random => None,
        None => {
            audit.allow_for_narrow_steps(&subjects)?;
            let mut passed = 0;
            search(&audit, &subjects, &mut |more| {
                passed += more;
                report(passed, subjects.len());
            })?
        }
    };
    found.map_or(Ok(()), |(subject, fault)| fail(&audit, subject, fault))
}

fn fail(audit: &Audit, subject: &Subject, fault: Fault) -> Result<()> {
    Err(Error::Model(format!("the gradient audit failed: {}", hints::explain(audit, subject, fault)?)))
}
