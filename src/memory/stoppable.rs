//! Work that can be stopped from inside the allocator.
//!
//! An allocator may not unwind, and one that fails aborts the process. So the work runs on a stack of
//! its own, and a stop switches back to the caller's and never returns. To the work, that is an
//! allocation that blocks for ever: nothing of it is dropped, and nothing that it borrows can end.

#[cfg(not(all(windows, target_arch = "aarch64")))]
pub(super) use switching::{Brake, run};
#[cfg(all(windows, target_arch = "aarch64"))]
pub(super) use unstoppable::{Brake, run};

#[cfg(not(all(windows, target_arch = "aarch64")))]
mod switching {
    use corosensei::stack::DefaultStack;
    use corosensei::{Coroutine, CoroutineResult, Yielder};

    /// Candle's backward recurses once for each operation. Only the pages that are used are resident.
    const STACK: usize = 64 << 20;

    pub(in crate::memory) struct Brake<Why>(*const Yielder<(), Why>);

    impl<Why> Brake<Why> {
        /// # Safety
        /// The caller must be inside the work that was given this brake.
        pub(in crate::memory) unsafe fn stop(&self, why: Why) {
            // SAFETY: the yielder lives for as long as its work runs.
            unsafe { &*self.0 }.suspend(why);
        }
    }

    pub(in crate::memory) fn run<T: 'static, Why: 'static>(
        work: impl FnOnce(Brake<Why>) -> T + 'static,
    ) -> Result<T, Why> {
        let stack = DefaultStack::new(STACK).unwrap_or_default();
        let mut coroutine = Coroutine::with_stack(stack, |yielder, ()| work(Brake(yielder)));
        match coroutine.resume(()) {
            CoroutineResult::Return(result) => Ok(result),
            CoroutineResult::Yield(why) => {
                // Dropping it would unwind through the allocator.
                std::mem::forget(coroutine);
                Err(why)
            }
        }
    }
}

/// Where stacks cannot be switched, the work always goes on.
#[cfg(all(windows, target_arch = "aarch64"))]
mod unstoppable {
    pub(in crate::memory) struct Brake<Why>(std::marker::PhantomData<Why>);

    impl<Why> Brake<Why> {
        /// # Safety
        /// None is needed; this matches the other form.
        pub(in crate::memory) unsafe fn stop(&self, _why: Why) {}
    }

    pub(in crate::memory) fn run<T, Why>(work: impl FnOnce(Brake<Why>) -> T) -> Result<T, Why> {
        Ok(work(Brake(std::marker::PhantomData)))
    }
}
