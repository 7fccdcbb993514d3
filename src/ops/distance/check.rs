//! The reference in Candle's own operations, and the random cases on which the other forms must agree with it.

use candle_core::DType;

use super::{Distance, Measure};
use crate::Result;
use crate::backend::check::{Case, Draw};
use crate::backend::portable::{PortableForm, add_total, load, relu, sigmoid, times};
use crate::backend::{Array, total};
use crate::random::Key;

impl PortableForm for Distance<'_> {
    fn run_portable(&self) -> Result<()> {
        let Self { measure, predictions, targets, scale, dpredictions, dtargets, totals } = *self;
        let predictions = &load(predictions)?.flatten_all()?;
        let targets = &load(targets)?.flatten_all()?;
        let error = (predictions - targets)?;
        let [losses, by_prediction, by_target] = match measure {
            Measure::Squared => [error.sqr()?, times(&error, 2.0)?, times(&error, -2.0)?],
            Measure::Absolute => [error.abs()?, error.sign()?, error.sign()?.neg()?],
            Measure::BinaryCrossEntropy => {
                let softplus = (relu(predictions)? + (predictions.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
                [(softplus - predictions * targets)?, (sigmoid(predictions)? - targets)?, predictions.neg()?]
            }
        };
        add_total(totals, total::LOSS, &losses)?;
        dpredictions.map_or(Ok(()), |out| out.store(&times(&by_prediction, scale)?))?;
        dtargets.map_or(Ok(()), |out| out.store(&times(&by_target, scale)?))
    }
}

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
        let totals = &d.backend.zeros(&[total::COUNT], DType::F64)?;
        let [dpredictions, dtargets] = [dpredictions.as_ref(), dtargets.as_ref()];
        let scale = 0.5;
        d.backend.run(Distance { measure, predictions, targets, scale, dpredictions, dtargets, totals })?;
        outputs.extend([totals].into_iter().chain(dpredictions).chain(dtargets).cloned());
    }
    Ok(outputs)
}
