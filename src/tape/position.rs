//! Which rows of the whole batch a pass is running.

/// The micro-batch in progress. A batch that is not cut is one micro-batch.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    /// `None` unless there are several processes.
    pub shard: Option<BatchShard>,
    /// Where it starts in the whole batch.
    pub first_row: usize,
    /// One if the model does not say where its rows are.
    pub rows: usize,
    /// Its rows' share of the batch's count.
    pub count: f64,
    pub is_last: bool,
}

/// The rows of a batch that one of several processes runs.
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
