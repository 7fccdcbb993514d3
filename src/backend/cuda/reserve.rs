//! What a process holds on a GPU beside its arrays, and how a budget is shared out around that.
//!
//! The driver reports only the whole GPU's free memory, which other processes move, so the
//! reserve is a fixed formula.

use super::driver::Hardware;
use crate::Bytes;

/// The pool takes memory from the GPU in blocks of this size.
const BLOCK: u64 = 32 << 20;
/// Room in the pool for its last, part-filled block and for gaps between arrays.
const SLACK: Bytes = Bytes::new(4 * BLOCK);

#[derive(Clone, Copy)]
pub(super) struct Reserve {
    /// Taken when the device is opened. Most of it is the stacks of all threads that can be resident.
    context: Bytes,
    /// Taken later, as kernels are first used: code, and cuBLAS's own workspaces.
    libraries: Bytes,
}

impl Reserve {
    pub(super) fn of(hardware: Hardware) -> Self {
        Self {
            context: Bytes::mib(128 + 3 * u64::from(hardware.multiprocessors)),
            libraries: Bytes::mib(if hardware.convolves { 256 } else { 128 }),
        }
    }

    pub(super) fn total(self) -> Bytes {
        self.context + self.libraries + SLACK
    }

    /// What the pool may take if the process may hold `limit`: whole blocks, and at least one, since
    /// to the driver zero means no limit.
    pub(super) fn pool_within(self, limit: Bytes) -> Bytes {
        Bytes::new(((limit - self.context - self.libraries).get() / BLOCK).max(1) * BLOCK)
    }

    /// What the process holds when the pool has `reserved` bytes of the GPU and has handed out `used`.
    pub(super) fn holding(self, used: Bytes, reserved: Bytes) -> Bytes {
        self.context + self.libraries + reserved.max(used + SLACK)
    }

    /// The largest budget on a GPU of `size` that has `free` left beside the pool's `reserved`.
    pub(super) fn largest_budget(self, free: Bytes, reserved: Bytes, size: Bytes) -> Bytes {
        (free + reserved + self.context).min(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserve() -> Reserve {
        Reserve::of(Hardware::new(8, 28, true))
    }

    #[test]
    fn a_full_pool_holds_the_plans_arrays_and_stays_inside_the_budget() {
        let reserve = reserve();
        for arrays in (0..5000).step_by(7).map(Bytes::mib) {
            let budget = arrays + reserve.total();
            let pool = reserve.pool_within(budget);
            assert!(pool >= arrays + Bytes::new(3 * BLOCK), "{pool} for {arrays}");
            assert_eq!(reserve.holding(arrays, pool), budget);
        }
    }

    #[test]
    fn gaps_beyond_the_slack_show_in_the_peak() {
        let reserve = reserve();
        let used = Bytes::mib(100);
        let held = reserve.holding(used, used + SLACK + Bytes::mib(64));
        assert_eq!(held, reserve.total() + used + Bytes::mib(64));
    }

    #[test]
    fn planning_for_what_is_free_leaves_room_for_the_libraries_and_the_slack() {
        let reserve = reserve();
        let free = Bytes::gib(2);
        let arrays = reserve.largest_budget(free, Bytes::default(), Bytes::gib(8)) - reserve.total();
        assert_eq!(arrays + reserve.libraries + SLACK, free);
        assert_eq!(reserve.largest_budget(free, Bytes::default(), free), free);
    }

    #[test]
    fn a_budget_below_the_reserve_never_lifts_the_cap() {
        assert_eq!(reserve().pool_within(Bytes::mib(1)), Bytes::new(BLOCK));
    }
}
