//! Whole pages from the system, and the freed ones that are kept for reuse.

pub(super) use crate::sys::memory::{map, page_size};
use crate::sys::memory::{mappings_divide, unmap};

/// Freed spans beyond this many go back to the system.
const SPANS: usize = 512;

/// Consecutive mapped pages that nothing uses. Where mappings do not divide, it is one whole mapping.
#[derive(Clone, Copy)]
struct PageSpan {
    start: usize,
    length: usize,
}

impl PageSpan {
    fn end(self) -> usize {
        self.start + self.length
    }

    fn split_at(self, length: usize) -> (Self, Self) {
        let front = Self { start: self.start, length };
        (front, Self { start: front.end(), length: self.length - length })
    }
}

/// Freed pages.
///
/// Where mappings divide, neighbours merge and spans split, so one size's pages serve another's.
/// Elsewhere a span serves only its own length, which is enough since steps repeat their sizes.
/// `DIVIDES = false` keeps to that rule on any system.
pub(super) struct Cache<const DIVIDES: bool = true> {
    spans: [PageSpan; SPANS],
    count: usize,
    bytes: usize,
}

impl<const DIVIDES: bool> Cache<DIVIDES> {
    pub(super) const fn new() -> Self {
        Self { spans: [PageSpan { start: 0, length: 0 }; SPANS], count: 0, bytes: 0 }
    }

    fn divides() -> bool {
        DIVIDES && mappings_divide()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The front of the shortest span that can serve `length`.
    pub(super) fn take(&mut self, length: usize) -> Option<usize> {
        let index = self.shortest(length)?;
        if !Self::divides() && self.spans[index].length != length {
            return None;
        }
        let (taken, rest) = self.remove(index).split_at(length);
        self.push(rest);
        Some(taken.start)
    }

    /// # Safety
    /// The pages came from [`map`] or [`Self::take`], and nothing uses them any more.
    /// Where mappings do not divide, they are all the pages of that call.
    pub(super) unsafe fn put(&mut self, start: usize, length: usize) {
        let mut span = PageSpan { start, length };
        if Self::divides() {
            span = self.merge_neighbours(span);
        }
        if self.count == SPANS {
            self.shrink_to(self.bytes / 2);
        }
        self.push(span);
    }

    /// Gives pages back to the system, from the shortest spans first, until at most `limit` bytes remain.
    pub(super) fn shrink_to(&mut self, limit: usize) {
        while self.bytes > limit
            && let Some(index) = self.shortest(0)
        {
            let excess = (self.bytes - limit).next_multiple_of(page_size());
            let span = self.remove(index);
            let kept = if Self::divides() { span.length.saturating_sub(excess) } else { 0 };
            let (front, back) = span.split_at(kept);
            self.push(front);
            // SAFETY: `put`'s caller gave these pages up, and they have just left the cache.
            unsafe { unmap(back.start, back.length) };
        }
    }

    /// Takes the spans that touch `span` out of the cache, and gives them all as one.
    fn merge_neighbours(&mut self, mut span: PageSpan) -> PageSpan {
        for index in (0..self.count).rev() {
            let other = self.spans[index];
            if other.end() == span.start || span.end() == other.start {
                self.remove(index);
                span = PageSpan { start: span.start.min(other.start), length: span.length + other.length };
            }
        }
        span
    }

    fn shortest(&self, at_least: usize) -> Option<usize> {
        (0..self.count).filter(|&i| self.spans[i].length >= at_least).min_by_key(|&i| self.spans[i].length)
    }

    fn push(&mut self, span: PageSpan) {
        if span.length == 0 {
            return;
        }
        if self.count == SPANS {
            // SAFETY: `put`'s caller gave these pages up, and they are not in the cache.
            return unsafe { unmap(span.start, span.length) };
        }
        self.spans[self.count] = span;
        self.count += 1;
        self.bytes += span.length;
    }

    fn remove(&mut self, index: usize) -> PageSpan {
        let span = self.spans[index];
        self.count -= 1;
        self.spans[index] = self.spans[self.count];
        self.bytes -= span.length;
        span
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(any(feature = "sys-switch", not(any(windows, feature = "sys-fallback"))))]
    fn freed_neighbours_serve_one_larger_request() {
        let page = page_size();
        let mut cache = Cache::<true>::new();
        let start = map(6 * page).unwrap();
        for first in [0, 4, 2] {
            // SAFETY: each pair of pages was just mapped and is put once.
            unsafe { cache.put(start + first * page, 2 * page) };
        }
        assert_eq!(cache.take(7 * page), None);
        assert_eq!(cache.take(5 * page), Some(start));
        assert_eq!(cache.bytes(), page);
        cache.shrink_to(0);
        assert_eq!(cache.take(page), None);
    }

    #[test]
    fn mappings_that_do_not_divide_are_reused_and_released_whole() {
        let page = page_size();
        let mut cache = Cache::<false>::new();
        let starts = [2, 3, 5].map(|pages| {
            let start = map(pages * page).unwrap();
            // SAFETY: the whole mapping was just made and is put once.
            unsafe { cache.put(start, pages * page) };
            start
        });
        for pages in [1, 4, 8, 10] {
            assert_eq!(cache.take(pages * page), None);
        }
        assert_eq!(cache.take(3 * page), Some(starts[1]));
        cache.shrink_to(6 * page);
        assert_eq!(cache.bytes(), 5 * page);
        assert_eq!(cache.take(5 * page), Some(starts[2]));
    }

    #[test]
    fn a_full_cache_makes_room_for_another_run() {
        let page = page_size();
        let mut cache = Cache::<false>::new();
        for _ in 0..=SPANS {
            // SAFETY: the whole mapping was just made and is put once.
            unsafe { cache.put(map(page).unwrap(), page) };
        }
        assert_eq!(cache.bytes(), (SPANS / 2 + 1) * page);
        cache.shrink_to(0);
    }
}
