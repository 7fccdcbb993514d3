//! The product of a decoder's step: a few rows, each of which gets the same bits however many there are.

use std::ops::Range;

use candle_core::DType;
use half::f16;

use super::SlabProduct;
use crate::Result;
use crate::backend::check::Draw;
use crate::backend::cpu::dense::StoredRows;
use crate::backend::cpu::{CpuForm, Machine, math};
use crate::backend::cpu::{Held, thin};
use crate::backend::cuda::{CudaForm, Hardware, Queue};
use crate::backend::portable::PortableForm;
use crate::backend::{Array, Contract, Operands, Work};
use crate::ops::quantise::cpu::Quantised;
use crate::ops::quantise::{Code, Slab};

/// Rows of the weight that stay in the cache while the input's rows go by.
const PANEL: usize = 32;
/// A shallower product, such as an adapter's second, would spend its time in adding up lanes.
const LEAST_DEPTH: usize = 64;

/// An f32 product with a transposed slab, which the CPU reads as it lies.
pub(crate) struct ThinProduct<'a>(pub SlabProduct<'a>);

impl Contract for ThinProduct<'_> {
    fn declare<'a>(&'a self, list: &mut Operands<'a>) -> Work {
        let SlabProduct { a, transposed, further, .. } = self.0;
        list.require(transposed && further.is_none() && !a.transposed && a.array.dtype() == DType::F32);
        self.0.declare(list)
    }
}

impl ThinProduct<'_> {
    /// One thread's sums, and its decoded panel.
    fn buffers(&self) -> [usize; 2] {
        let SlabProduct { a, slab, .. } = self.0;
        [PANEL.saturating_mul(a.array.height()), if slab.code.is_some() { PANEL * slab.width } else { 0 }]
    }
}

impl CpuForm for ThinProduct<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        match self.0.slab.width {
            ..LEAST_DEPTH => self.0.cpu_workspace(cpu),
            _ => cpu.threads.saturating_mul(self.buffers().iter().sum()),
        }
    }

    fn cpu_work(&self, work: Work) -> Work {
        self.0.cpu_work(work)
    }

    fn run_cpu(&self, cpu: Machine, scratch: &mut [f32]) {
        let SlabProduct { a, slab, bias, out, accumulate, .. } = self.0;
        let (rows, depth) = a.size();
        if depth < LEAST_DEPTH {
            return self.0.run_cpu(cpu, scratch);
        }
        let input =
            Input { cpu, x: (&cpu.view(a.array).all()[a.first_column..], a.stride()), sizes: [rows, depth] };
        let [weight, result] = cpu.views([&slab.array, out.array]);
        let quantised = slab.code.map(|code| Quantised::new(cpu, slab, code, true));
        let bias = bias.map(|bias| cpu.view(bias).all::<f32>());
        let (columns, first_column, stride) = (out.columns, out.first_column, out.stride());
        let stored_width = slab.array.width();
        let buffers = self.buffers();
        let panel_work = PANEL * depth * rows.div_ceil(4);
        cpu.ranges_with(
            scratch,
            buffers.iter().sum(),
            columns.div_ceil(PANEL),
            panel_work,
            &|buffer, panels| {
                let (sums, decoded) = buffer.split_at_mut(buffers[0]);
                for first in panels.map(|panel| panel * PANEL) {
                    let count = PANEL.min(columns - first);
                    let (start, len) = (first * stored_width, count * stored_width);
                    match (&quantised, weight.dtype()) {
                        (Some(quantised), _) => {
                            let decoded = &mut decoded[..count * depth];
                            for (row, line) in (first..).zip(decoded.chunks_mut(depth)) {
                                quantised.read_into(row, 0, line);
                            }
                            input.multiply(decoded, sums, following(weight.slice::<u8>(start, len)));
                        }
                        (_, DType::BF16) => input.stream(weight.slice::<u16>(start, len), sums),
                        (_, DType::F16) => input.stream(weight.slice::<f16>(start, len), sums),
                        _ => input.stream(weight.slice::<f32>(start, len), sums),
                    }
                    for (row, sums) in sums.chunks_mut(PANEL).enumerate() {
                        let sums = &mut sums[..count];
                        math::add(sums, bias.map_or(&[], |bias| &bias[first..]));
                        // SAFETY: these columns are the task's own, and the operands lie elsewhere.
                        unsafe { result.put(row * stride + first_column + first, sums, accumulate) };
                    }
                }
            },
        );
    }
}

/// The left operand.
struct Input<'a> {
    cpu: Machine<'a>,
    x: (&'a [f32], usize),
    sizes: [usize; 2],
}

impl Input<'_> {
    fn multiply(&self, panel: &[impl Held], sums: &mut [f32], next: Range<usize>) {
        thin::dots(self.cpu.level, self.x, self.sizes, panel, (sums, PANEL), next);
    }

    fn stream(&self, panel: &[impl Held], sums: &mut [f32]) {
        self.multiply(panel, sums, following(panel));
    }
}

/// The addresses of the panel after this one.
fn following<T>(panel: &[T]) -> Range<usize> {
    let own = thin::addresses(panel);
    own.end..own.end.saturating_add(own.len())
}

// SAFETY: its contract includes that of the product which it runs.
unsafe impl CudaForm for ThinProduct<'_> {
    fn cuda_workspace(&self, hardware: Hardware) -> usize {
        self.0.cuda_workspace(hardware)
    }

    fn run_cuda(&self, queue: Queue) -> Result<()> {
        self.0.run_cuda(queue)
    }
}

impl PortableForm for ThinProduct<'_> {
    fn run_portable(&self) -> Result<()> {
        self.0.run_portable()
    }
}

/// A product with a weight in each form.
pub(super) fn case(d: &mut Draw) -> Result<Vec<Array>> {
    let [m, n, k] = [d.size(14, 40), d.size(40, 200), 50 + d.size(90, 300)];
    let [before, after] = [d.below(3) * 4, d.below(9)];
    let a = d.wide(&[m, before + k])?;
    let forms = [(DType::BF16, None), (DType::F16, None), (DType::F32, None), (DType::F32, Some(Code::Nf4))];
    let product = |(dtype, code): (DType, Option<Code>)| {
        let mut slab = Slab::dense(d.typed(&[n, k], dtype)?);
        if let Some(code) = code {
            slab = d.backend.encode(&slab.array, code, 0)?;
        }
        if !d.backend.kernels().mixes_types() {
            slab = Slab::dense(d.backend.decode(slab, DType::F32)?);
        }
        let whole = d.wide(&[m, before + n + after])?;
        let accumulate = d.flip();
        let bias = Some(d.wide(&[n])?).filter(|_| d.flip());
        let a = a.matrix().columns(before..before + k);
        let out = whole.matrix().columns(before..before + n);
        let product = SlabProduct {
            a,
            slab: &slab,
            transposed: true,
            bias: bias.as_ref(),
            further: None,
            out,
            accumulate,
        };
        d.backend.run(ThinProduct(product)).map(|()| whole.clone())
    };
    forms.into_iter().map(product).collect()
}
