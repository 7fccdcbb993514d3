//! Parallel loops on rayon's threads, which stay awake from one loop to the next.
//!
//! A step is thousands of loops of under a millisecond. In rayon's own scope one side or the other sleeps at the end of
//! each, and waking it takes tens of microseconds on a virtual machine. And here a thread takes the same part of each
//! loop, so it finds its last results in its own cache. Another chiplet's is as slow as memory.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

/// How long a helper waits for the next loop before it goes back to rayon.
const BETWEEN_LOOPS: Duration = Duration::from_micros(200);
/// How long a thread stays awake while others finish their last tasks.
const WITHIN_A_LOOP: Duration = Duration::from_millis(3);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// One thread's place in a team, in cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// [`Work`] that its helper is offered, or null. Whoever swaps it out decides whether it runs.
    offer: AtomicPtr<Work<'static>>,
    is_done: AtomicBool,
    /// Whether its helper has been spawned, and has not gone back.
    is_manned: AtomicBool,
    /// The next task of its share.
    next: AtomicUsize,
}

/// A calling thread, in the first seat, and its helpers.
#[derive(Default)]
struct Team {
    seats: Vec<Seat>,
    is_in_a_loop: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

thread_local! {
    static TEAM: Cell<Option<Arc<Team>>> = const { Cell::new(None) };
}

impl Team {
    fn attempt(&self, work: Work, seat: usize) {
        if let Err(cause) = catch_unwind(AssertUnwindSafe(|| work(seat))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
        }
    }

    fn help(&self, index: usize) {
        let seat = &self.seats[index];
        let mut worked = Instant::now();
        let mut needed = worked;
        while needed.elapsed() < BETWEEN_LOOPS {
            if !seat.offer.load(Relaxed).is_null()
                // SAFETY: `lead` keeps the work that it has offered until it has taken that back, or seen it done.
                && let Some(&work) = unsafe { seat.offer.swap(ptr::null_mut(), Acquire).as_ref() }
            {
                self.attempt(work, index);
                seat.is_done.store(true, Release);
                worked = Instant::now();
                needed = worked;
                continue;
            }
            if self.is_in_a_loop.load(Relaxed) {
                needed = Instant::now().min(worked + WITHIN_A_LOOP);
            }
            // It comes straight back, unless another thread wants this core.
            thread::yield_now();
        }
        seat.is_manned.store(false, Relaxed);
    }

    /// Runs `work` in the first seat, and in any other of so many `workers` whose helper comes in time.
    fn lead(self: &Arc<Self>, workers: usize, work: Work) {
        let helped = &self.seats[1..workers];
        for (index, seat) in (1..).zip(helped) {
            if !seat.is_manned.swap(true, Relaxed) {
                let team = self.clone();
                rayon::spawn(move || team.help(index));
            }
        }
        self.is_in_a_loop.store(true, Relaxed);
        for seat in helped {
            seat.is_done.store(false, Relaxed);
            seat.offer.store(ptr::from_ref(&work).cast_mut().cast(), Release);
        }
        self.attempt(work, 0);
        let start = Instant::now();
        for seat in helped.iter().filter(|seat| seat.offer.swap(ptr::null_mut(), Relaxed).is_null()) {
            while !seat.is_done.load(Acquire) {
                if start.elapsed() < WITHIN_A_LOOP {
                    thread::yield_now()
                } else {
                    thread::sleep(BETWEEN_LOOPS)
                }
            }
        }
        self.is_in_a_loop.store(false, Relaxed);
        let panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(cause) = panic {
            resume_unwind(cause);
        }
    }
}

/// Calls `body(seat, task)` once for each of `count` tasks, on this thread and up to `threads - 1` others.
///
/// A seat is below both `threads` and `count`, and no two threads have the same one. Each starts on its own run of
/// the tasks, and then helps with the others'.
pub(crate) fn each_task(threads: usize, count: usize, body: &(dyn Fn(usize, usize) + Sync)) {
    let workers = threads.min(count);
    if workers < 2 {
        return (0..count).for_each(|task| body(0, task));
    }
    let new = || Arc::new(Team { seats: (0..threads).map(|_| Seat::default()).collect(), ..Team::default() });
    let team = TEAM.take().filter(|team| team.seats.len() >= workers).unwrap_or_else(new);
    let start = |seat: usize| count / workers * seat + seat.min(count % workers);
    (0..workers).for_each(|seat| team.seats[seat].next.store(start(seat), Relaxed));
    team.lead(workers, &|seat| {
        for owner in (seat..workers).chain(0..seat) {
            while let task = team.seats[owner].next.fetch_add(1, Relaxed)
                && task < start(owner + 1)
            {
                body(seat, task);
            }
        }
    });
    TEAM.set(Some(team));
}

#[cfg(test)]
mod tests {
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
