//! A right operand that is packed once, where many tiles would each pack it again.

use std::ops::Range;

use candle_core::DType;

use super::ahead::Region;
use super::level::Level;
use super::machine::Machine;
use super::micro::{live_columns, panel_width};
use super::pairs::is_paired;
use super::tile::{Buffers, DEPTH, Right, Tiling};

/// `[panel, line, column]`, where a line is one element of the depth, or two in pairs.
pub(crate) struct Packed<'scratch> {
    panels: &'scratch [f32],
    lines: usize,
    width: usize,
    together: usize,
}

impl<'scratch> Packed<'scratch> {
    /// In f32 elements, for activations of `dtype`.
    pub(crate) fn len(cpu: Machine, dtype: DType, [columns, depth]: [usize; 2]) -> usize {
        let lines = depth.div_ceil(1 + usize::from(is_paired(cpu.level, dtype)));
        lines.saturating_mul(columns.next_multiple_of(panel_width(cpu.level)).next_multiple_of(16))
    }

    /// `right` must build its panels in their buffers, unless they are to be paired. `panels` has [`Self::len`], and
    /// `scratch` is the workspace of a `tiling` of the product.
    pub(crate) fn new(
        cpu: Machine,
        dtype: DType,
        (right, [columns, depth]): (&dyn Right, [usize; 2]),
        panels: &'scratch mut [f32],
        (tiling, scratch): (&Tiling, &mut [f32]),
    ) -> Self {
        let is_paired = is_paired(cpu.level, dtype);
        let (width, together) = (panel_width(cpu.level), 1 + usize::from(is_paired));
        let (lines, passes) = (depth.div_ceil(together), depth.div_ceil(DEPTH));
        let shared = cpu.share(panels);
        let pack = |wide: &mut [f32], task: usize| {
            let (column, start) = (task / passes * width, task % passes * DEPTH);
            let part = start..depth.min(start + DEPTH);
            let len = part.len().div_ceil(together) * width;
            // SAFETY: these lines of this panel are the task's own.
            let to = unsafe { shared.slice_mut(column * lines + start / together * width, len) };
            if is_paired {
                let (live, wide) =
                    (live_columns(cpu.level, columns - column), &mut wide[..part.len() * width]);
                right.paired_panel(cpu.level, [column, live], part, (wide, to));
            } else {
                right.panel(column, part, to);
            }
        };
        cpu.tasks_with(scratch, tiling.thread_workspace(), columns.div_ceil(width) * passes, &pack);
        Self { panels, lines, width, together }
    }
}

impl Right for Packed<'_> {
    fn panel<'a>(&'a self, column: usize, depth: Range<usize>, _: &'a mut [f32]) -> &'a [f32] {
        let start = column * self.lines + depth.start / self.together * self.width;
        &self.panels[start..][..depth.len().div_ceil(self.together) * self.width]
    }

    fn paired_panel<'a>(
        &'a self,
        _: Level,
        [column, _]: [usize; 2],
        depth: Range<usize>,
        _: Buffers<'_, 'a>,
    ) -> &'a [f32] {
        self.panel(column, depth, &mut [])
    }

    fn panel_source(&self, column: usize, depth: Range<usize>) -> Region {
        if depth.is_empty() { Region::default() } else { Region::of(self.panel(column, depth, &mut [])) }
    }
}
