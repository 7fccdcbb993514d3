//! In Candle's own operations.

use super::{Distance, Measure};
use crate::Result;
use crate::backend::portable::{add_total, load, relu, sigmoid, times};
use crate::backend::{PortableForm, total};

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
