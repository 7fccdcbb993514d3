//! The rows of a batch that one of several processes is dealt.

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BatchShard {
    /// Of the inputs, along which the rows lie.
    pub dimension: usize,
    pub first_row: usize,
    /// Of all the processes.
    pub whole_rows: usize,
    /// Whether there are no rows. The process then runs on a stand-in, to keep in step, and adds zeros to every sum.
    pub is_idle: bool,
}

impl BatchShard {
    /// Where the `rows` lie in a value of `dims`: where they do in the inputs if that fits, and else first.
    pub(crate) fn row_axis(self, dims: &[usize], rows: usize) -> usize {
        let fits = dims.get(self.dimension) == Some(&rows);
        // The last dimension is a width, unless nothing else could be the rows.
        let is_width = self.dimension + 1 == dims.len() && dims[0] == rows;
        if fits && !is_width { self.dimension } else { 0 }
    }
}
