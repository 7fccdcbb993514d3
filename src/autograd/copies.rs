//! Weights in the type that a product needs.

use std::collections::HashMap;

use candle_core::DType;

use super::{Parameter, Session};
use crate::Result;
use crate::ops::Array;

/// 16-bit copies of weights, for a back end that needs them. They last for one pass over one block.
#[derive(Default)]
pub(super) struct WeightCopies(HashMap<(Parameter, DType), Array>);

impl WeightCopies {
    pub(super) fn get(&mut self, session: &Session, weight: Parameter, dtype: DType) -> Result<Array> {
        let master = session.store.array(weight);
        if dtype == DType::F32 || session.backend.kernels().mixes_types() {
            return Ok(master.clone());
        }
        if let Some(copy) = self.0.get(&(weight, dtype)) {
            return Ok(copy.clone());
        }
        let copy = session.backend.copy(master, dtype)?;
        self.0.insert((weight, dtype), copy.clone());
        Ok(copy)
    }
}
