//! The product of patches with filters, on the CPU.

use std::ops::Range;

use candle_core::DType;

use super::cpu_operands::Patches;
use crate::backend::Array;
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::packed::Packed;
use crate::backend::cpu::tile::{Right, Sink, Tiling};
use crate::backend::cpu::{Machine, Region, cut, micro, pairs};

/// A pass that reads filters, as a product of patches with them.
pub(super) struct FilterProduct<'a> {
    pub weight: &'a Array,
    pub out: &'a Array,
    /// Whether it leads from the filters to the channels, as the input's gradient does.
    pub is_reversed: bool,
}

impl FilterProduct<'_> {
    /// The columns and the whole depth.
    fn sizes(&self) -> [usize; 2] {
        [self.out.width(), self.weight.len() / self.out.width()]
    }

    fn tiling(&self, cpu: Machine, positions: usize) -> Tiling {
        let [columns, depth] = self.sizes();
        Tiling::new(cpu, self.out.dtype(), [positions, columns, depth], [192, 512])
    }

    /// Of the filters as they are gathered in f32, and as they are packed from those or from a 1x1 weight.
    fn buffers(&self, cpu: Machine) -> [usize; 2] {
        let [wide, own] = [DType::F32, self.out.dtype()].map(|dtype| Packed::len(cpu, dtype, self.sizes()));
        match self.weight.width() {
            1 => [0, own],
            _ => [wide, if pairs::is_paired(cpu.level, self.out.dtype()) { own } else { 0 }],
        }
    }

    pub(super) fn workspace(&self, cpu: Machine) -> usize {
        self.buffers(cpu).iter().sum::<usize>() + self.tiling(cpu, self.out.height()).workspace(cpu)
    }

    /// `cells` are the filters' taps that the `patches` have.
    pub(super) fn run(
        &self,
        cpu: Machine,
        (patches, positions): (&Patches, usize),
        cells: &[usize],
        mut scratch: &mut [f32],
        sink: Sink,
    ) {
        let Self { weight, out, is_reversed } = *self;
        let [gathered, panels] = cut(&mut scratch, self.buffers(cpu));
        let tiling = self.tiling(cpu, positions);
        let (channels, area) = (weight.dims()[1], weight.width().pow(2));
        let filters: &dyn Right = if area == 1 {
            &Dense::rows_of(cpu, weight, channels, !is_reversed)
        } else {
            let strides = if is_reversed { [area, channels * area] } else { [channels * area, area] };
            &Filters::pack(cpu, weight, [out.width(), self.sizes()[1] / area], strides, cells, gathered)
        };
        let sizes = [out.width(), patches.depth()];
        let packed = (!panels.is_empty())
            .then(|| Packed::new(cpu, out.dtype(), (filters, sizes), panels, (&tiling, scratch)));
        let filters = packed.as_ref().map_or(filters, |packed| packed);
        tiling.run(cpu, &[(patches, filters, 0..patches.depth())], scratch, sink);
    }
}

/// Filters, rearranged once a call into whole panels: `[panel, tap, channel, panel_width]`.
struct Filters<'scratch> {
    panels: &'scratch [f32],
    depth: usize,
    width: usize,
}

impl<'scratch> Filters<'scratch> {
    /// The weight for output column `o`, channel `c` and tap `t` is at `o * strides[0] + c * strides[1] + cells[t]`.
    fn pack(
        cpu: Machine,
        weight: &Array,
        [columns, channels]: [usize; 2],
        strides: [usize; 2],
        cells: &[usize],
        panels: &'scratch mut [f32],
    ) -> Self {
        let weight = cpu.view(weight).all::<f32>();
        let width = micro::panel_width(cpu.level);
        let depth = cells.len() * channels;
        let shared = cpu.share(panels);
        cpu.ranges(columns.div_ceil(width), depth * width, &|range| {
            for panel in range {
                // SAFETY: this panel is the task's own.
                let packed = unsafe { shared.slice_mut::<f32>(panel * depth * width, depth * width) };
                let present = width.min(columns - panel * width);
                for channel in 0..channels {
                    for (tap, cell) in cells.iter().enumerate() {
                        let line = &mut packed[(tap * channels + channel) * width..][..width];
                        let from = &weight[panel * width * strides[0] + channel * strides[1] + cell..];
                        line[..present].iter_mut().enumerate().for_each(|(o, to)| *to = from[o * strides[0]]);
                        line[present..].fill(0.0);
                    }
                }
            }
        });
        Self { panels, depth, width }
    }
}

impl Right for Filters<'_> {
    fn panel<'a>(&'a self, column: usize, depth: Range<usize>, _: &'a mut [f32]) -> &'a [f32] {
        &self.panels[column * self.depth + depth.start * self.width..][..depth.len() * self.width]
    }

    fn panel_source(&self, column: usize, depth: Range<usize>) -> Region {
        Region::of(self.panel(column, depth, &mut []))
    }
}
