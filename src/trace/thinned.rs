//! A series of any length in bounded memory.

/// An item of a [`Thinned`] series.
pub trait Merge: Copy {
    /// One item that stands for this one and the `next`.
    fn merge(self, next: Self) -> Self;
}

/// At most `MOST` items, an even number, each of which stands for equally many of those pushed.
pub struct Thinned<T, const MOST: usize> {
    items: Vec<T>,
    /// How many an item stands for, and how many more the last one takes.
    stride: usize,
    room: usize,
}

impl<T, const MOST: usize> Default for Thinned<T, MOST> {
    fn default() -> Self {
        Self { items: Vec::new(), stride: 1, room: 0 }
    }
}

impl<T: Merge, const MOST: usize> Thinned<T, MOST> {
    /// Adds an item at the end.
    pub fn push(&mut self, item: T) {
        if let Some(last) = self.items.last_mut().filter(|_| self.room > 0) {
            (*last, self.room) = (last.merge(item), self.room - 1);
            return;
        }
        if self.items.len() == MOST {
            for pair in 0..MOST / 2 {
                self.items[pair] = self.items[2 * pair].merge(self.items[2 * pair + 1]);
            }
            self.items.truncate(MOST / 2);
            self.stride *= 2;
        }
        self.items.push(item);
        self.room = self.stride - 1;
    }

    /// The items that are left.
    pub fn into_vec(self) -> Vec<T> {
        self.items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Merge for [usize; 2] {
        fn merge(self, next: Self) -> Self {
            assert_eq!(self[1], next[0]);
            [self[0], next[1]]
        }
    }

    #[test]
    fn any_number_of_items_is_covered_evenly_by_a_bounded_few() {
        for count in 1..200 {
            let mut series = Thinned::<_, 8>::default();
            (0..count).for_each(|index| series.push([index, index + 1]));
            let items = series.into_vec();
            let stride = count.div_ceil(8).next_power_of_two();
            let expected = (0..count).step_by(stride).map(|start| [start, count.min(start + stride)]);
            assert_eq!(items, expected.collect::<Vec<_>>());
        }
    }
}
