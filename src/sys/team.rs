//! Parallel loops on rayon's threads, which stay awake from one loop to the next.
//!
//! A step is thousands of loops of under a millisecond. In rayon's own scope one side or the other sleeps at the end of
//! each, and waking it takes tens of microseconds on a virtual machine.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// How long a helper waits for the next loop before it goes back to rayon.
const BETWEEN_LOOPS: Duration = Duration::from_micros(200);
/// How long a thread stays awake while others finish their last tasks.
const WITHIN_A_LOOP: Duration = Duration::from_millis(3);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// One calling thread's helpers.
#[derive(Default)]
struct Team {
    /// The [`Work`] of the loop that is running, or null.
    work: AtomicPtr<Work<'static>>,
    /// How many more helpers that loop takes, and how many have left it.
    seats: AtomicUsize,
    finished: AtomicUsize,
    /// Helpers that have been spawned and have not gone back.
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

thread_local! {
    static TEAM: Cell<Option<Arc<Team>>> = const { Cell::new(None) };
}

/// Lets a thread that shares this core run, and else comes straight back.
fn pause() {
    std::thread::yield_now();
}

impl Team {
    fn attempt(&self, work: Work, seat: usize) {
        if let Err(cause) = catch_unwind(AssertUnwindSafe(|| work(seat))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
        }
    }

    fn help(&self) {
        let mut worked = Instant::now();
        let mut needed = worked;
        while needed.elapsed() < BETWEEN_LOOPS {
            if let Ok(seat) = self.seats.fetch_update(AcqRel, Relaxed, |seats| seats.checked_sub(1)) {
                // SAFETY: `lead` stored the work before it offered the seat, and waits for each that was taken.
                self.attempt(unsafe { *self.work.load(Relaxed) }, seat);
                self.finished.fetch_add(1, Release);
                worked = Instant::now();
                needed = worked;
                continue;
            }
            if !self.work.load(Relaxed).is_null() {
                needed = Instant::now().min(worked + WITHIN_A_LOOP);
            }
            pause();
        }
        self.helpers.fetch_sub(1, Relaxed);
    }

    fn lead(self: &Arc<Self>, helpers: usize, work: Work) {
        self.finished.store(0, Relaxed);
        self.work.store(std::ptr::from_ref(&work).cast_mut().cast(), Relaxed);
        for _ in self.helpers.fetch_max(helpers, Relaxed)..helpers {
            let team = self.clone();
            rayon::spawn(move || team.help());
        }
        self.seats.store(helpers, Release);
        self.attempt(work, 0);
        let taken = helpers - self.seats.swap(0, AcqRel);
        let start = Instant::now();
        while self.finished.load(Acquire) < taken {
            if start.elapsed() < WITHIN_A_LOOP { pause() } else { std::thread::sleep(BETWEEN_LOOPS) }
        }
        self.work.store(std::ptr::null_mut(), Relaxed);
        let panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(cause) = panic {
            resume_unwind(cause);
        }
    }
}

/// Calls `body(seat, task)` once for each of `count` tasks, on this thread and up to `threads - 1` others.
///
/// A seat is below both `threads` and `count`, and no two threads have the same one.
pub(crate) fn each_task(threads: usize, count: usize, body: &(dyn Fn(usize, usize) + Sync)) {
    let next = AtomicUsize::new(0);
    let work = |seat| {
        while let task = next.fetch_add(1, Relaxed)
            && task < count
        {
            body(seat, task);
        }
    };
    match threads.min(count) {
        0 | 1 => work(0),
        workers => {
            let team = TEAM.take().unwrap_or_default();
            team.lead(workers - 1, &work);
            TEAM.set(Some(team));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn each_task_runs_once_and_no_seat_is_shared() {
        for (threads, count) in (0..3000).map(|round| (1 + round % 5, round % 37)) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            let seats: Vec<_> = (0..threads.min(count)).map(|_| AtomicBool::new(false)).collect();
            each_task(threads, count, &|seat, task| {
                assert!(!seats[seat].swap(true, Acquire));
                each_task(2, 2, &|_, _| _ = runs[task].fetch_add(1, Relaxed));
                seats[seat].store(false, Release);
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 2));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_once_no_task_is_running() {
        for failing in 0..8 {
            let running = AtomicUsize::new(0);
            let outcome = catch_unwind(|| {
                each_task(3, 8, &|_, task| {
                    assert!(task != failing, "on purpose");
                    running.fetch_add(1, Relaxed);
                    std::thread::sleep(Duration::from_millis(1));
                    running.fetch_sub(1, Relaxed);
                })
            });
            assert!(outcome.is_err() && running.load(Relaxed) == 0);
        }
    }
}
