//! Long loops of like calls, which a sizer prices without walking them.

use std::ops::Range;

use candle_core::DType;

use super::executor::Backend;
use super::meter::RoundCost;
use crate::Result;

impl Backend {
    /// Calls `round(index)` `count` times. Rounds make the same calls on the same shapes, keep nothing,
    /// and use no weight that could be offloaded.
    ///
    /// A sizer walks one round, and only the first time that it or a twin meets this `name`, `sizes` and
    /// `dtype`, which must therefore decide the calls.
    pub(crate) fn repeat(
        &self,
        count: usize,
        (name, sizes, dtype): (&'static str, &[usize], DType),
        round: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        if !self.is_sizing() || count == 0 {
            return (0..count).try_for_each(round);
        }
        let key = (name, sizes.to_vec(), dtype);
        let known = self.round_costs.borrow().get(&key).copied();
        let cost = match known {
            Some(cost) => cost,
            None => {
                let cost = self.meter.measure(|| round(0))?;
                self.round_costs.borrow_mut().insert(key, cost);
                cost
            }
        };
        self.add_rounds(cost, count)
    }

    /// Calls `tile` on each of `ranges`. A tile's calls follow from its length, and only the first tile
    /// may keep anything. So after that one, a sizer walks one tile of each length.
    pub(crate) fn each_tile(
        &self,
        mut ranges: impl Iterator<Item = Range<usize>>,
        tile: impl Fn(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        if !self.is_sizing() {
            return ranges.try_for_each(tile);
        }
        ranges.next().map_or(Ok(()), &tile)?;
        let mut ranges = ranges.peekable();
        while let Some(range) = ranges.next() {
            let mut count = 1;
            while ranges.next_if(|next| next.len() == range.len()).is_some() {
                count += 1;
            }
            let outer = self.meter.other_rounds.replace(self.rounds() * count as u64 - 1);
            let cost = self.meter.measure(|| tile(range));
            self.meter.other_rounds.set(outer);
            self.add_rounds(cost?, count)?;
        }
        Ok(())
    }

    /// How many tiles the one that a sizer is walking stands for.
    pub(super) fn rounds(&self) -> u64 {
        self.meter.other_rounds.get() + 1
    }

    fn add_rounds(&self, cost: RoundCost, count: usize) -> Result<()> {
        self.add_nanoseconds(cost.nanoseconds.saturating_mul(count as u64));
        self.lease(cost.bytes).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use candle_core::Device;

    use super::*;

    /// Takes memory and time in proportion to `size`.
    fn round(sizer: &Backend, size: usize) -> Result<()> {
        sizer.add_nanoseconds(7 * size as u64);
        sizer.empty(&[size, 1000], DType::F32).map(drop)
    }

    #[test]
    fn repeated_rounds_cost_what_walking_them_does_and_are_walked_once() -> Result<()> {
        let backend = Backend::tuned(&Device::Cpu)?;
        let walks = Cell::new(0);
        for sizer in [backend.sizer(), backend.sizer()] {
            let _kept = sizer.empty(&[50], DType::F32)?;
            let walked = sizer.watch(|| (0..9).try_for_each(|_| round(&sizer, 30)))?;
            let counted = |_| {
                walks.update(|walks| walks + 1);
                round(&sizer, 30)
            };
            assert_eq!(sizer.watch(|| sizer.repeat(9, ("test", &[30], DType::F32), counted))?, walked);
        }
        assert_eq!(walks.get(), 1);
        Ok(())
    }

    #[test]
    fn tiles_cost_what_walking_them_does() -> Result<()> {
        let sizer = Backend::tuned(&Device::Cpu)?.sizer();
        let ranges = [0..2, 2..7, 7..12, 12..17, 17..18];
        let tile = |range: Range<usize>| round(&sizer, range.len());
        let walked = sizer.watch(|| ranges.clone().into_iter().try_for_each(tile))?;
        assert_eq!(sizer.watch(|| sizer.each_tile(ranges.into_iter(), tile))?, walked);
        Ok(())
    }
}
