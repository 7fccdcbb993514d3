//! An operation whose arguments have passed its contract.

use std::rc::Rc;

use candle_core::DType;

use super::array::Array;
use super::buffer::{self, Access};
use super::meter::Meter;
use super::operands::{Operand, Operands};
use super::operation::Operation;
use super::work::Work;
use crate::error::require;
use crate::{Error, Result};

pub(crate) struct Call<'a> {
    pub(super) operation: &'a dyn Operation,
    operands: Vec<Operand<'a>>,
    pub(super) work: Work,
}

impl<'a> Call<'a> {
    /// The operands must all be arrays of the back end that has `meter`. A void operation makes no call.
    pub(super) fn new(operation: &'a dyn Operation, meter: &Rc<Meter>) -> Result<Option<Self>> {
        let mut list = Operands::default();
        let work = operation.declare(&mut list);
        if list.is_void {
            return Ok(None);
        }
        require!(
            list.all.iter().all(|operand| operand.array.buffer().lease.is_on(meter)),
            "a value was kept from an earlier pass; a block must make its values anew each time it runs"
        );
        if list.disagree {
            let arrays: Vec<String> = list.all.iter().map(|operand| operand.array.to_string()).collect();
            return Err(Error::Model(format!(
                "{} cannot take {}: their shapes or types disagree",
                operation.name(),
                arrays.join(", ")
            )));
        }
        Ok(Some(Self { operation, operands: list.all, work }))
    }

    /// Runs `kernel`, which may use the addresses of the operands and of the f32 `workspace`.
    ///
    /// Meanwhile nothing else can free or move them, nor touch an output in host memory. The workspace
    /// overlaps no operand, and an output overlaps another only as the contract allows.
    pub(super) fn hold(mut self, workspace: &'a Array, kernel: &dyn Fn() -> Result<()>) -> Result<()> {
        require!(workspace.dtype() == DType::F32, "a workspace must be f32, not {workspace}");
        self.operands.push(Operand { array: workspace, access: Access::Write, group: None });
        let uses: Vec<_> = self.operands.iter().map(|it| (it.array.buffer(), it.access)).collect();
        buffer::hold(&uses, &mut || {
            self.check_overlaps()?;
            kernel()
        })
    }

    fn check_overlaps(&mut self) -> Result<()> {
        self.operands.retain(|operand| !operand.array.is_empty());
        self.operands.sort_unstable_by_key(|operand| operand.array.address());
        for (index, first) in self.operands.iter().enumerate() {
            let end = first.array.address() + first.array.bytes();
            let later = self.operands[index + 1..].iter();
            for second in later.take_while(|second| second.array.address() < end) {
                require!(
                    may_overlap(first, second),
                    "{} cannot run on {} and {}, which share memory; give it a copy of one",
                    self.operation.name(),
                    first.array,
                    second.array
                );
            }
        }
        Ok(())
    }
}

fn may_overlap(first: &Operand, second: &Operand) -> bool {
    let only_read = first.access == Access::Read && second.access == Access::Read;
    let in_one_group = first.group.is_some() && first.group == second.group;
    let elements = |array: &Array| (array.address(), array.len(), array.dtype());
    only_read || (in_one_group && elements(first.array) == elements(second.array))
}
