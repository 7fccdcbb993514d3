//! Memory that is asked for while a product multiplies, so that the next copy finds it in the cache.
//!
//! A burst of requests would stall the core as the copy itself does. So they go a few at a time, between the sums.

use super::simd::{LINE, claim_line, prefetch_line};

/// Evenly spaced runs of bytes. They are never read, so they need not exist.
#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) stride: usize,
    pub(super) runs: usize,
    /// Whether they are about to be written.
    pub(super) is_output: bool,
}

impl Region {
    pub(crate) fn of(values: &[f32]) -> Self {
        Self {
            address: values.as_ptr() as usize,
            len: size_of_val(values),
            stride: 0,
            runs: 1,
            is_output: false,
        }
    }

    /// One of `parts` equal shares.
    pub(crate) fn share(self, part: usize, parts: usize) -> Self {
        if self.runs == 1 {
            let [first, end] = [part, part + 1].map(|part| self.len * part / parts);
            return Self { address: self.address.wrapping_add(first), len: end - first, ..self };
        }
        let [first, end] = [part, part + 1].map(|part| self.runs * part / parts);
        Self { address: self.address.wrapping_add(first * self.stride), runs: end - first, ..self }
    }

    /// At most.
    fn lines(&self) -> usize {
        self.runs * (self.len.div_ceil(LINE) + 1)
    }
}

/// A walk over some regions' cache lines.
pub(super) struct Ahead<'a> {
    later: &'a [Region],
    /// What is left of the present region, after the present run.
    region: Region,
    /// What is left of that run.
    next: usize,
    end: usize,
    lines_a_step: usize,
}

impl<'a> Ahead<'a> {
    /// A walk that ends within this many `steps`.
    pub(super) fn new(regions: &'a [Region], steps: usize) -> Self {
        /// More would wait on each other.
        const MOST_LINES: usize = 48;
        let lines: usize = regions.iter().map(Region::lines).sum();
        let lines_a_step = lines.div_ceil(steps.max(1)).min(MOST_LINES);
        Self { later: regions, region: Region::default(), next: 0, end: 0, lines_a_step }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) {
        self.visit(|address, is_output| if is_output { claim_line(address) } else { prefetch_line(address) });
    }

    #[inline(always)]
    fn visit(&mut self, mut visit: impl FnMut(usize, bool)) {
        for _ in 0..self.lines_a_step {
            while self.next >= self.end {
                if self.region.runs > 0 {
                    let Region { address, len, stride, .. } = self.region;
                    (self.next, self.end) = (address / LINE * LINE, address.wrapping_add(len));
                    self.region.address = address.wrapping_add(stride);
                    self.region.runs -= 1;
                } else if let Some(&region) = self.later.split_off_first() {
                    self.region = region;
                } else {
                    return;
                }
            }
            visit(self.next, self.region.is_output);
            self.next = self.next.saturating_add(LINE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_meets_each_line_of_each_share_within_its_steps() {
        let strided = Region { address: 1000, len: 100, stride: 640, runs: 3, is_output: false };
        let one = Region { address: 64, len: 64, stride: 0, runs: 1, is_output: true };
        let regions = [strided.share(0, 2), Region::default(), strided.share(1, 2), one];
        let (mut ahead, mut lines) = (Ahead::new(&regions, 4), Vec::new());
        (0..4).for_each(|_| ahead.visit(|address, _| lines.push(address / LINE)));
        assert_eq!(lines, [15, 16, 17, 25, 26, 27, 35, 36, 37, 1]);
    }
}
