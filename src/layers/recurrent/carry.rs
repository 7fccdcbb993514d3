//! A recurrent state `[B,H]` that outlives its batch.

use candle_core::DType;

use crate::error::require;
use crate::ops::Array;
use crate::params::{Init, Parameter, Role, Staged};
use crate::tape::Phase;
use crate::{Context, Parameters, Result, Value};

/// What one batch leaves for the next, in truncated backpropagation through time. No gradient crosses it.
///
/// It holds a state `[rows, width]`; a smaller batch uses the first rows.
///
/// ```
/// let mut parameters = Parameters::new();
/// let carry = Carry::new(&mut parameters, "state", 2, 8)?;
#[doc = in_block!(parameters; x: [2, 8])]
/// let state = carry.read(cx, 2)?;
/// assert_eq!(state.dims(), [2, 8]);
/// let next = cx.add(state, x)?;
/// carry.write(cx, next)?;
#[doc = end_block!()]
/// ```
///
/// It starts at zero. In training it changes once a step, however often a block runs, and not in a
/// skipped step; a checkpoint holds it with the optimizer's state. Evaluation carries a state of its
/// own, which each training step sets back to zero.
#[derive(Clone, Copy, Debug)]
pub struct Carry {
    training: Parameter,
    evaluation: Parameter,
}

impl Carry {
    /// Declares room for the largest batch's `rows` of `width`.
    pub fn new(parameters: &mut Parameters, name: &str, rows: usize, width: usize) -> Result<Self> {
        let mut declare = |name, role| parameters.declare(name, &[rows, width], Init::Constant(0.0), role);
        Ok(Self {
            training: declare(name.into(), Role::Carried)?,
            evaluation: declare(format!("{name}.evaluation"), Role::Transient)?,
        })
    }

    /// Every process holds all the rows, since a shorter batch is sharded differently.
    fn all_rows<'a>(&self, cx: &Context<'a>) -> Result<&'a Array> {
        cx.session.store.parameters.check_owns([self.evaluation])?;
        Ok(cx.parameter(if cx.is_training() { self.training } else { self.evaluation }))
    }

    /// This process's `rows` of `all`.
    fn own(cx: &Context, all: &Array, rows: usize) -> Result<Array> {
        let first = cx.session.shard().filter(|shard| !shard.is_idle).map_or(0, |shard| shard.first_row);
        all.narrow(first..first + rows)
    }

    /// The whole batch's state in f32, and where it goes, given this process's rows of it.
    fn gather(&self, cx: &Context, own: &Array, whole_rows: usize) -> Result<[Array; 2]> {
        let all = self.all_rows(cx)?;
        let gathered = cx.backend.zeros(all.dims(), DType::F32)?;
        cx.backend.overwrite(&Self::own(cx, &gathered, own.height())?, own)?;
        // A pass that only runs ahead stages nothing.
        if cx.phase != Phase::Ahead {
            cx.session.sum_over_processes(&gathered, 0)?;
        }
        Ok([gathered.narrow(0..whole_rows)?, all.narrow(0..whole_rows)?])
    }

    /// What the last batch left in the first `rows`. Read it before [`Self::write`].
    pub fn read(&self, cx: &mut Context, rows: usize) -> Result<Value> {
        let own = Self::own(cx, self.all_rows(cx)?, rows)?;
        Ok(Value::constant(cx.backend.copy(&own, cx.dtype())?))
    }

    /// Leaves `state` for the next batch.
    pub fn write(&self, cx: &mut Context, state: Value) -> Result<()> {
        let to = Self::own(cx, self.all_rows(cx)?, state.array.height())?;
        require!(
            state.dims() == to.dims(),
            "a carried state must be {:?}, not {:?}",
            to.dims(),
            state.dims()
        );
        let from = cx.activation(state)?.array;
        let [from, to] = match cx.session.shard() {
            Some(shard) => self.gather(cx, &from, shard.whole_rows)?,
            // A copy, since a view would hold all of its buffer until the step ends.
            None if cx.is_training() => [cx.backend.copy(&from, DType::F32)?, to],
            None => [from, to],
        };
        if !cx.is_training() {
            return cx.backend.overwrite(&to, &from);
        }
        cx.stage(Staged::Carry { from, to, clear: self.evaluation });
        Ok(())
    }
}
