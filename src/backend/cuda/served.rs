//! Who has done a GPU's work: our kernels, cuBLAS or cuDNN.

use std::cell::{Cell, RefCell};

/// Calls, by who served them.
#[derive(Clone, Debug, Default)]
pub struct Served {
    /// This crate's own.
    pub kernels: u64,
    /// Matrix products.
    pub cublas: u64,
    /// Convolutions.
    pub cudnn: u64,
    /// Why the first convolution that ran without cuDNN did so, in a build that has it.
    pub fallback: Option<String>,
}

#[derive(Default)]
pub(super) struct Journal {
    pub served: RefCell<Served>,
    pub notices: RefCell<Vec<String>>,
    has_told_of_fallback: Cell<bool>,
}

impl Journal {
    pub(super) fn count(&self, counter: fn(&mut Served) -> &mut u64) {
        *counter(&mut self.served.borrow_mut()) += 1;
    }

    pub(super) fn fall_back(&self, reason: String) {
        if !self.has_told_of_fallback.replace(true) {
            self.notices.borrow_mut().push(format!(
                "{reason}, so that convolution and any like it run as products of patches, which is slower"
            ));
        }
        self.served.borrow_mut().fallback.get_or_insert(reason);
    }
}
