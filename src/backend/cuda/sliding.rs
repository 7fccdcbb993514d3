//! The sliding window that convolutions and poolings share.

use super::driver::int;
use crate::Result;
use crate::backend::array::Array;
use crate::backend::window::Window;

/// The twin of `Sliding` in `window.cuh`.
#[repr(C)]
pub(crate) struct Sliding([i32; 7]);

impl Sliding {
    pub(crate) fn over(window: Window, images: &Array) -> Result<Self> {
        let [_, height, width, _] = images.shape("a batch of images")?;
        Ok(Self([
            int(height)?,
            int(width)?,
            int(window.positions(height))?,
            int(window.positions(width))?,
            int(window.size)?,
            int(window.stride)?,
            int(window.padding)?,
        ]))
    }
}
