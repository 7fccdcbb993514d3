//! A [`Bus`] on the host, for tests. Each copy is put off for as long as it may be, so a missing wait shows.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::bus::{Bus, Direction, Pinned, Ticket};
use crate::Result;

#[derive(Default)]
pub(super) struct EmulatedBus {
    /// From where, to where, and how many bytes.
    waiting: RefCell<VecDeque<[usize; 3]>>,
    done: Cell<usize>,
}

impl Pinned for Vec<Cell<u8>> {
    fn address(&self) -> usize {
        self.as_ptr() as usize
    }
}

impl EmulatedBus {
    fn started(&self) -> usize {
        self.done.get() + self.waiting.borrow().len()
    }
}

impl Bus for EmulatedBus {
    fn pin(&self, bytes: usize) -> Result<Rc<dyn Pinned>> {
        Ok(Rc::new(vec![Cell::new(0u8); bytes]))
    }

    unsafe fn start(&self, direction: Direction, device: usize, host: usize, bytes: usize) -> Result<Ticket> {
        let copy = if direction == Direction::In { [host, device, bytes] } else { [device, host, bytes] };
        self.waiting.borrow_mut().push_back(copy);
        Ok(Ticket(self.started()))
    }

    fn finish(&self, ticket: Ticket) -> Result<()> {
        while self.done.get() < ticket.0 {
            let [from, to, bytes] = self.waiting.borrow_mut().pop_front().unwrap();
            // SAFETY: `start`'s contract.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
            self.done.update(|done| done + 1);
        }
        Ok(())
    }

    fn synchronise(&self) -> Result<()> {
        self.finish(Ticket(self.started()))
    }
}
