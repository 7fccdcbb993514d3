//! The window of a convolution or a pooling.

/// A square window that slides over an image. Outside the image a convolution sees zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Window {
    /// How many positions it takes along `length`; zero if it does not fit.
    pub(crate) fn positions(&self, length: usize) -> usize {
        (length + 2 * self.padding).checked_sub(self.size).map_or(0, |slack| slack / self.stride + 1)
    }

    /// Whether it is a proper window, which makes `[N,H,W,_]` images of `output`'s size from `input`'s.
    pub(crate) fn leads(&self, input: [usize; 4], output: [usize; 4]) -> bool {
        let [images, height, width, _] = input;
        self.stride > 0
            && self.padding < self.size
            && height.min(width) > 0
            && output[..3] == [images, self.positions(height), self.positions(width)]
    }
}
