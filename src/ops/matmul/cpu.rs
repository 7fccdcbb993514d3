//! On the CPU.

use super::{Gemm, SlabProduct};
use crate::backend::cpu::dense::Dense;
use crate::backend::cpu::packed::Packed;
use crate::backend::cpu::tile::{Right, Term, Tiling};
use crate::backend::cpu::{CpuForm, Machine, as_indices, math, vectorised};
use crate::backend::{Array, Matrix, Padding, Work};
use crate::ops::quantise::cpu::Quantised;

/// In the cost table, a product with fewer rows takes as long as one with this many.
const FEWEST_ROWS: f64 = 12.0;

/// With fewer rows, the right operand is packed too seldom for once to be better.
const MANY_ROWS: usize = 1000;

/// All of a product but its right operand.
struct Product<'a> {
    a: Matrix<'a>,
    bias: Option<&'a Array>,
    further: Option<[Matrix<'a>; 2]>,
    out: Matrix<'a>,
    accumulate: bool,
}

impl<'a> Product<'a> {
    fn of_gemm(&Gemm { a, bias, out, accumulate, .. }: &Gemm<'a>) -> Self {
        Self { a, bias, further: None, out: out.matrix(), accumulate }
    }

    fn of_slab(&SlabProduct { a, bias, further, out, accumulate, .. }: &SlabProduct<'a>) -> Self {
        Self { a, bias, further, out, accumulate }
    }

    /// Of the rows, the columns and the depth, if `a` has this many stored rows.
    fn tiling(&self, cpu: Machine, stored_rows: usize, is_packed: bool) -> Tiling {
        let [rows, depth] =
            if self.a.transposed { [self.a.columns, stored_rows] } else { [stored_rows, self.a.columns] };
        let depth = depth.saturating_add(self.further.map_or(0, |[left, _]| left.columns));
        // With nothing to pack again for each tile down, wide tiles pack the left operand less often.
        let most = if is_packed { [144, 1024] } else { [336, 512] };
        Tiling::new(cpu, self.a.array.dtype(), [rows, self.out.columns, depth], most)
    }

    /// Of the right operand, if it is packed once. That takes at most a quarter of what the activations take, so a
    /// tight budget, whose activations are small, does without.
    fn packed_len(&self, cpu: Machine) -> usize {
        let (rows, depth) = self.a.size();
        let dtype = self.a.array.dtype();
        let len = Packed::len(cpu, dtype, [self.out.columns, depth]);
        let bytes =
            rows.saturating_mul(depth.saturating_add(self.out.columns)).saturating_mul(dtype.size_in_bytes());
        if !self.a.transposed && rows >= MANY_ROWS && len <= bytes / 4 / size_of::<f32>() { len } else { 0 }
    }

    /// With padding, the tiles' buffers are followed by a list of the other rows.
    fn workspace(&self, cpu: Machine) -> usize {
        let rows = self.a.array.height();
        let packed = self.packed_len(cpu);
        // A smaller batch may go the other way.
        let [plain, own] =
            [false, packed > 0].map(|is_packed| self.tiling(cpu, rows, is_packed).workspace(cpu));
        plain.max(own.saturating_add(packed)).saturating_add(self.a.padding.map_or(0, |_| rows))
    }

    /// Lists the stored rows of `a` that are not padding at the end of `scratch`, if any are.
    fn needed_rows<'s>(&self, cpu: Machine, scratch: &mut &'s mut [f32]) -> Option<&'s [u32]> {
        let Padding { marks, mark, length, before } = self.a.padding?;
        let rows = 0..u32::try_from(marks.len()).ok()?;
        let list = as_indices(scratch.split_off_mut(scratch.len() - marks.len()..)?);
        let mut count = 0;
        for ((row, own), place) in
            rows.zip(cpu.view(marks).all::<u32>()).zip((0..*length).cycle().skip(before % length))
        {
            list[count] = row;
            count += usize::from(own != mark || place == 0);
        }
        (count < marks.len()).then_some(&list[..count])
    }

    fn work(&self, work: Work) -> Work {
        let flops = work.flops * (FEWEST_ROWS / self.out.array.height().max(1) as f64).max(1.0);
        Work { flops, ..work }.tiled(self.a.array.dtype())
    }

    /// `needed` are the stored rows of `a` that count. Where those are the depth, `right` must have only them too.
    fn run(&self, cpu: Machine, right: &dyn Right, needed: Option<&[u32]>, scratch: &mut [f32]) {
        let Self { a, bias, further, out, accumulate } = *self;
        let result = cpu.view(out.array);
        let stride = out.stride();
        let first_column = out.first_column;
        let bias = bias.map(|bias| cpu.view(bias).all::<f32>());
        let left = Dense::new(cpu, a).only(needed);
        let sink = |row: usize, column: usize, values: &mut [f32]| {
            let place = |row: usize| if a.transposed { row } else { left.place(row) };
            vectorised!(cpu.level, {
                result.prefetch(place(row + 2) * stride + first_column + column, values.len());
                if let Some(bias) = bias {
                    math::add(values, &bias[column..]);
                }
                // SAFETY: no element reaches a sink twice, no row is listed twice, and the operands lie elsewhere.
                unsafe { result.put(place(row) * stride + first_column + column, values, accumulate) };
            });
        };
        let stored_rows = needed.map_or(a.array.height(), <[u32]>::len);
        let depth = if a.transposed { stored_rows } else { a.columns };
        let further = further
            .map(|[left, right]| (Dense::new(cpu, left).only(needed), Dense::new(cpu, right), left.columns));
        let tiling = self.tiling(cpu, stored_rows, self.packed_len(cpu) > 0);
        let (panels, scratch) = scratch.split_at_mut(self.packed_len(cpu));
        let packed = (!panels.is_empty()).then(|| {
            Packed::new(cpu, a.array.dtype(), (right, [out.columns, depth]), panels, (&tiling, scratch))
        });
        let right = packed.as_ref().map_or(right, |packed| packed);
        let mut terms: Vec<Term> = vec![(&left, right, 0..depth)];
        if let Some((left, right, rank)) = &further {
            terms.push((left, right, 0..*rank));
        }
        tiling.run(cpu, &terms, scratch, &sink);
        if let Some(written) = needed.filter(|_| !a.transposed && !accumulate) {
            self.clear_all_but(cpu, written);
        }
    }

    /// What the memory held before might be no number, and would spread through a product with zero.
    fn clear_all_but(&self, cpu: Machine, written: &[u32]) {
        let Matrix { array, first_column, columns, .. } = self.out;
        let (bytes, size, stride) = (cpu.view(array).bytes(), array.dtype().size_in_bytes(), array.width());
        cpu.ranges(array.height(), columns, &|rows| {
            for row in rows.filter(|&row| written.binary_search(&(row as u32)).is_err()) {
                // SAFETY: these rows are the task's own, and the operands lie elsewhere.
                unsafe { bytes.slice_mut::<u8>((row * stride + first_column) * size, columns * size) }
                    .fill(0);
            }
        });
    }
}

impl CpuForm for Gemm<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        Product::of_gemm(self).workspace(cpu)
    }

    fn cpu_work(&self, work: Work) -> Work {
        Product::of_gemm(self).work(work)
    }

    fn run_cpu(&self, cpu: Machine, mut scratch: &mut [f32]) {
        let product = Product::of_gemm(self);
        let needed = product.needed_rows(cpu, &mut scratch);
        product.run(
            cpu,
            &Dense::new(cpu, self.b).only(needed.filter(|_| self.a.transposed)),
            needed,
            scratch,
        );
    }
}

impl CpuForm for SlabProduct<'_> {
    fn cpu_workspace(&self, cpu: Machine) -> usize {
        Product::of_slab(self).workspace(cpu)
    }

    fn cpu_work(&self, work: Work) -> Work {
        Product::of_slab(self).work(work)
    }

    fn run_cpu(&self, cpu: Machine, mut scratch: &mut [f32]) {
        let product = Product::of_slab(self);
        let needed = product.needed_rows(cpu, &mut scratch);
        match self.slab.code {
            None => product.run(cpu, &Dense::new(cpu, self.dense()), needed, scratch),
            Some(code) => {
                product.run(cpu, &Quantised::new(cpu, self.slab, code, self.transposed), needed, scratch)
            }
        }
    }
}
