//! What a trainer shows of its parameters, and copies of them for other code.

use std::sync::PoisonError;

use candle_core::{DType, Device, Var};
use candle_nn::VarMap;

use super::Trainer;
use crate::weights::merged_contents;
use crate::{Error, LoadReport, ParameterInfo, Result};

impl Trainer {
    /// The weights and buffers, in the order of their declaration, LoRA's adapters included.
    pub fn parameters(&self) -> Vec<ParameterInfo> {
        self.store.parameters.list()
    }

    /// What the starting weights lacked, and what they had besides. Empty if the trainer had none, or resumed.
    pub fn load_report(&self) -> &LoadReport {
        &self.load_report
    }

    /// Copies the weights and buffers into `variables`, with LoRA's adapters merged into their layers.
    ///
    /// A variable that is there is overwritten in place, so a module that was built on it sees the new values.
    /// The others are added, as f32 on the host. If a shape differs, or the budget has no room, nothing changes.
    pub fn copy_to(&self, variables: &VarMap) -> Result<()> {
        self.check_whole()?;
        let mut variables = variables.data().lock().unwrap_or_else(PoisonError::into_inner);
        let mut contents = merged_contents(&self.store);
        // Candle's batch norm keeps no count.
        contents.retain(|(_, content)| content.float_dims().is_some());
        let mut new_bytes = 0;
        for (name, content) in &contents {
            let dims = content.float_dims().unwrap_or_default();
            match variables.get(name) {
                None => new_bytes += content.bytes() as u64,
                Some(there) if there.dims() == dims && there.dtype().is_float() => {}
                Some(there) => {
                    return Err(Error::Input(format!(
                        "`{name}` is {} {:?} in the VarMap, but floats {dims:?} in the model",
                        there.dtype().as_str(),
                        there.dims()
                    )));
                }
            }
        }
        self.require_room(new_bytes, "a copy of the weights")?;

        for (name, content) in contents {
            let variable = match variables.get(&name) {
                Some(there) => there.clone(),
                None => Var::zeros(content.float_dims().unwrap_or_default(), DType::F32, &Device::Cpu)?,
            };
            content.copy_to(&variable)?;
            variables.insert(name, variable);
        }
        Ok(())
    }
}
