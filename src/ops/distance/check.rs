//! Random cases, on which the forms must agree.

use candle_core::DType;

use super::{Distance, Measure};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::{Array, total};
use crate::random::Key;

pub(crate) const CASES: &[Case] = &[("element-wise losses", distances)];

fn distances(d: &mut Draw) -> Result<Vec<Array>> {
    let dims = [d.size(9, 70), d.size(70, 700)];
    let mut outputs = Vec::new();
    for measure in [Measure::Squared, Measure::Absolute, Measure::BinaryCrossEntropy] {
        let spread =
            |key: Key, index| if index == 3 { -200.0 } else { key.below(index, 64) as f32 / 4.0 - 8.0 };
        let predictions = &d.filled(&dims, d.dtype, spread)?;
        let dtype = if d.flip() { d.dtype } else { DType::F32 };
        let targets = &d.filled(&dims, dtype, |key, index| key.below(index, 5) as f32 / 4.0)?;
        let dpredictions = Some(d.over(predictions)?).filter(|_| d.below(4) > 0);
        let dtargets = d.flip().then(|| targets.clone());
        let totals = d.backend.zeros(&[total::COUNT], DType::F64)?;
        d.backend.run(Distance {
            measure,
            predictions,
            targets,
            scale: 0.5,
            dpredictions: dpredictions.as_ref(),
            dtargets: dtargets.as_ref(),
            totals: &totals,
        })?;
        outputs.extend([totals].into_iter().chain(dpredictions).chain(dtargets));
    }
    Ok(outputs)
}
