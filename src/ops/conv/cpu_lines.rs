//! A convolution of few channels, such as a network's first, straight from the lines of its images.
//!
//! Its patches would be short runs that repeat each pixel many times, and copying them would cost as much as the
//! product. Here the lines under a *span* of outputs are copied once, and the product's rows overlap in them.

use super::cpu_operands::image_dims;
use crate::backend::cpu::micro::{LeftBlock, Pass, STRIP, multiply_rows};
use crate::backend::cpu::sums::add_wide;
use crate::backend::cpu::tile::LONG_PASS;
use crate::backend::cpu::{ArrayView, Machine, Region, as_doubles, cut, pairs, vectorised};
use crate::backend::{Array, Window};

/// The most outputs in a span, which lies within one line.
const SPAN: usize = 128;
/// With more elements in a row of taps, patches copy well.
const MOST_TAPS: usize = 32;
/// With more filters, the copies are a small share of the work.
const MOST_FILTERS: usize = 128;
/// Spans, or pairs of them, that a weight's gradient sums in f32 before it adds them in f64.
const SHORT_SUM: usize = 4;

/// The sizes of a convolution that goes this way.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    window: Window,
    /// `[N,H,W,C]`
    input: [usize; 4],
    output: [usize; 4],
}

/// Outputs that adjoin in a line.
struct OutputSpan {
    image: usize,
    row: usize,
    column: usize,
    len: usize,
    /// Where they start in the output.
    start: usize,
}

impl Lines {
    /// If it pays. It then does for any larger images.
    pub(super) fn new(window: Window, x: &Array, y: &Array) -> Option<Self> {
        let [input, output] = [x, y].map(image_dims);
        let lines = Self { window, input, output };
        let has_whole_strips = y.width() <= MOST_FILTERS && y.width().is_multiple_of(STRIP);
        let overlaps = window.size > window.stride && lines.taps() <= MOST_TAPS;
        (has_whole_strips && overlaps && y.dims()[2] >= 12).then_some(lines)
    }

    /// In one row of a window.
    fn taps(self) -> usize {
        self.window.size * self.input[3]
    }

    /// Between two windows.
    fn step(self) -> usize {
        self.window.stride * self.input[3]
    }

    /// Between the copies of two lines.
    fn line_stride(self) -> usize {
        (SPAN * self.step() + self.taps()).next_multiple_of(STRIP) | STRIP
    }

    /// The elements of a span's lines, of its outputs, and of the weight.
    fn sizes(self) -> [usize; 3] {
        let (rows, filters) = (self.window.size, self.output[3]);
        [rows * self.line_stride(), SPAN * filters, rows * self.taps() * filters]
    }

    fn spans(self) -> usize {
        let dims = self.output;
        dims[0] * dims[1] * dims[2].div_ceil(SPAN)
    }

    fn span(self, index: usize) -> OutputSpan {
        let (height, width) = (self.output[1], self.output[2]);
        let across = width.div_ceil(SPAN);
        let line = index / across;
        let [column, end] = [0, 1].map(|next| width * (index % across + next) / across);
        let start = (line * width + column) * self.output[3];
        OutputSpan { image: line / height, row: line % height, column, len: end - column, start }
    }

    /// Copies the lines under `span`, with zeros for the padding and past its last window.
    fn load(self, x: ArrayView, span: &OutputSpan, lines: &mut [f32]) {
        let Window { size, stride, padding } = self.window;
        let (height, width, channels) = (self.input[1], self.input[2], self.input[3]);
        let left = span.column * stride;
        // In pixels of the padded image.
        let inside = left.max(padding)..(left + (span.len - 1) * stride + size).min(width + padding);
        for (tap, line) in lines.chunks_exact_mut(self.line_stride()).take(size).enumerate() {
            let row = (span.row * stride + tap).wrapping_sub(padding);
            if row >= height || inside.is_empty() {
                line.fill(0.0);
                continue;
            }
            let (before, rest) = line.split_at_mut((inside.start - left) * channels);
            let (pixels, after) = rest.split_at_mut(inside.len() * channels);
            before.fill(0.0);
            x.read_into(((span.image * height + row) * width + inside.start - padding) * channels, pixels);
            after.fill(0.0);
        }
    }

    /// For the next few spans from `index`: the lines that they are the first to need, and their outputs.
    fn regions(self, [x, y]: [ArrayView; 2], index: usize, count: usize) -> [Region; 2] {
        let Window { size, stride, padding } = self.window;
        let span = self.span(index);
        let line = self.input[2] * self.input[3];
        let row = span.image * self.input[1] + (span.row * stride + size - stride).saturating_sub(padding);
        let pixels = (row * line + span.column * self.step(), line);
        let outputs = count * span.len * self.output[3];
        [x.region(pixels, [count * stride, span.len * self.step()]), y.region((span.start, 0), [1, outputs])]
    }

    /// For either pass.
    pub(super) fn workspace(self, cpu: Machine) -> usize {
        2 * self.sizes()[2] + cpu.threads * self.thread_workspace()
    }

    fn thread_workspace(self) -> usize {
        3 * self.sizes().iter().sum::<usize>() + STRIP
    }

    pub(super) fn forward(self, cpu: Machine, [x, weight, y]: [&Array; 3], mut scratch: &mut [f32]) {
        let [lines_len, outputs_len, weight_len] = self.sizes();
        let (size, filters, stride) = (self.window.size, self.output[3], self.line_stride());
        let is_paired = pairs::is_paired(cpu.level, x.dtype());
        let [rows, paired_rows] = cut(&mut scratch, [weight_len; 2]);
        self.transpose_weight(cpu.view(weight).all(), rows);
        // Where each window starts a pair, neighbouring taps are paired, which pads less than pairing its rows.
        let is_along = is_paired && self.step().is_multiple_of(2);
        let (taps, row_len) = (self.taps(), weight_len / size);
        if is_along {
            for (row, to) in rows.chunks(row_len).zip(paired_rows.chunks_mut(taps.div_ceil(2) * filters)) {
                pairs::pair_lines(cpu.level, (row, filters), [taps, filters], (to, filters));
            }
        } else if is_paired {
            pairs::pair_lines(cpu.level, (rows, row_len), [size, row_len], (paired_rows, row_len));
        }
        let rows = if is_paired { paired_rows } else { rows };
        let along = 1 + usize::from(is_along);
        let runs = if is_paired && !is_along { size.div_ceil(2) } else { size };
        let views @ [x, y] = cpu.views([x, y]);
        let buffer_len = self.thread_workspace();
        cpu.ranges_with(scratch, buffer_len, self.spans(), outputs_len, &|mut buffers, spans| {
            let [lines, paired_lines, sums] = cut(&mut buffers, [lines_len, lines_len, outputs_len]);
            for index in spans {
                let span = self.span(index);
                self.load(x, &span, lines);
                if is_along {
                    vectorised!(cpu.level, { pairs::narrow(cpu.level, lines, paired_lines) });
                } else if is_paired {
                    pairs::pair_lines(cpu.level, (lines, stride), [size, stride], (paired_lines, stride));
                }
                let values = if is_paired { &*paired_lines } else { &*lines };
                let ahead = &self.regions(views, index + 1, 1);
                multiply_rows(
                    cpu.level,
                    LeftBlock { values, row_stride: self.step() / along, depth_stride: 1 },
                    [span.len, filters, taps.div_ceil(along)],
                    (rows, filters),
                    (sums, filters),
                    Pass { is_paired, runs, run_stride: stride / along, ahead, ..Pass::new(false) },
                );
                // SAFETY: these spans are the task's own, and the input lies elsewhere.
                unsafe { y.write(span.start, &sums[..span.len * filters]) };
            }
        });
    }

    /// From `[filter, channel, tap]` to `[tap, channel, filter]`.
    fn transpose_weight(self, weight: &[f32], to: &mut [f32]) {
        let (area, channels, filters) = (self.window.size.pow(2), self.input[3], self.output[3]);
        for (at, &value) in weight.iter().enumerate() {
            to[(at % area * channels + at / area % channels) * filters + at / area / channels] = value;
        }
    }

    /// Fills `partial`, `[part, tap, channel, filter]`, with the sums over `parts` shares of the spans.
    pub(super) fn weight_gradient(
        self,
        cpu: Machine,
        [x, dy]: [&Array; 2],
        parts: usize,
        partial: &mut [f32],
        scratch: &mut [f32],
    ) {
        let [lines_len, outputs_len, weight_len] = self.sizes();
        let filters = self.output[3];
        let is_paired = pairs::is_paired(cpu.level, x.dtype());
        // A pair is made of two spans.
        let together = 1 + usize::from(is_paired);
        let views @ [x, dy] = cpu.views([x, dy]);
        let shared = cpu.share(partial);
        cpu.tasks_with(scratch, self.thread_workspace(), parts, &|mut buffers, part| {
            let len = lines_len + outputs_len;
            let [copies, paired, sums] = cut(&mut buffers, [2 * len, len, weight_len]);
            let totals = &mut as_doubles(buffers)[..weight_len];
            totals.fill(0.0);
            let spans = self.spans() * part / parts..self.spans() * (part + 1) / parts;
            for (done, first) in spans.clone().step_by(together).enumerate() {
                let count = together.min(spans.end - first);
                let mut depth = 0;
                for (index, copy) in (first..first + count).zip(copies.chunks_exact_mut(len)) {
                    let span = self.span(index);
                    let (lines, gradients) = copy.split_at_mut(lines_len);
                    let (gradients, rest) = gradients.split_at_mut(span.len * filters);
                    self.load(x, &span, lines);
                    dy.read_into(span.start, gradients);
                    rest.fill(0.0);
                    depth = span.len.max(depth);
                }
                if is_paired {
                    pairs::pair_lines(cpu.level, (copies, len), [count, len], (paired, len));
                }
                let (lines, gradients) = if is_paired { &*paired } else { &*copies }.split_at(lines_len);
                let regions = self.regions(views, first + count, count);
                let (rows, passes) = (self.window.size, depth.div_ceil(LONG_PASS));
                let step = depth.div_ceil(passes);
                for (row, sums) in sums.chunks_exact_mut(self.taps() * filters).enumerate() {
                    for (pass, start) in (0..depth).step_by(step).enumerate() {
                        let values = &lines[row * self.line_stride() + start * self.step()..];
                        let ahead = &regions.map(|region| region.share(row * passes + pass, rows * passes));
                        multiply_rows(
                            cpu.level,
                            LeftBlock { values, row_stride: 1, depth_stride: self.step() },
                            [self.taps(), filters, step.min(depth - start)],
                            (&gradients[start * filters..], filters),
                            (sums, filters),
                            Pass { is_paired, ahead, ..Pass::new(done % SHORT_SUM > 0 || pass > 0) },
                        );
                    }
                }
                if (done + 1) % SHORT_SUM == 0 || first + count == spans.end {
                    add_wide(totals, sums);
                }
            }
            sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = *total as f32);
            // SAFETY: this part is the task's own.
            unsafe { shared.write(part * weight_len, sums) };
        });
    }
}
