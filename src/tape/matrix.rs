//! Products with a weight, a slab at a time, whatever its form and its place.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use candle_core::DType;

use super::Session;
use crate::Result;
use crate::backend::{Matrix, Padding};
use crate::ops::Array;
use crate::ops::copy::CastAll;
use crate::ops::matmul::thin::ThinProduct;
use crate::ops::matmul::{Gemm, SlabProduct};
use crate::ops::quantise::Slab;
use crate::params::{Form, Parameter, Placed, Run, TokenRows};

/// The most elements of weights that one launch converts. Beyond that, a launch takes less time than its work.
const CONVERTED_TOGETHER: usize = 4 << 20;

/// A weight, a slab's first row, and the type of the activations that it meets.
type CopyKey = (Parameter, usize, DType);

/// Slabs that had to be read or converted. They last for one pass over one block.
#[derive(Clone, Default)]
pub(crate) struct WeightCopies(Rc<RefCell<HashMap<CopyKey, Slab>>>);

/// A weight `W` of `[outputs, inputs]`, during one pass over one block.
pub(crate) struct WeightMatrix<'a> {
    pub(super) session: &'a Session<'a>,
    pub(crate) copies: WeightCopies,
    pub(crate) parameter: Parameter,
    /// Whether nothing will read its product, which is then a mere shape.
    pub(super) is_unread: bool,
    /// Of the activations that it meets.
    pub(super) padding: Option<Padding>,
    /// Further activations and their weight, whose product is added to this one's.
    pub(super) further: Option<[Array; 2]>,
}

impl WeightMatrix<'_> {
    pub(crate) fn skipping(self, padding: Option<Padding>) -> Self {
        Self { padding, ..self }
    }

    /// The same, but each projection adds that of `x` by `other`, which is one slab, in the same direction.
    pub(crate) fn adding(self, x: &Array, other: &WeightMatrix) -> Result<Self> {
        let weight = other.slab(0..other.outputs(), x.dtype())?.array;
        Ok(Self { further: Some([x.clone(), weight]), ..self })
    }

    fn tokens<'b>(&'b self, activations: &'b Array) -> Matrix<'b> {
        Matrix { padding: self.padding.as_ref(), ..activations.matrix() }
    }

    fn placed(&self) -> &Placed {
        self.session.store.weight(self.parameter)
    }

    pub(crate) fn outputs(&self) -> usize {
        self.placed().dims()[0]
    }

    /// Of its product with `x`.
    pub(crate) fn output_dims(&self, x: &Array) -> Vec<usize> {
        [&x.dims()[..x.dims().len() - 1], &[self.outputs()]].concat()
    }

    /// These rows, ready for a product with activations of `dtype`.
    fn slab(&self, rows: Range<usize>, dtype: DType) -> Result<Slab> {
        let Session { backend, store, .. } = self.session;
        let key = (self.parameter, rows.start, dtype);
        if let Some(copy) = self.copies.0.borrow().get(&key) {
            return Ok(copy.clone());
        }
        // The copies of a larger matrix are worth holding only where they are smaller than it, and it is here.
        let is_kept =
            rows.len() == self.outputs() || (self.placed().form() == Form::F32 && !store.offloads());
        if self.convert_with_siblings(dtype)? {
            return self.slab(rows, dtype);
        }
        let mut slab = self.placed().fetch(rows)?;
        if !backend.kernels().mixes_types() {
            slab = Slab::dense(backend.decode(slab, dtype)?);
        }
        if is_kept {
            self.copies.0.borrow_mut().insert(key, slab.clone());
        }
        Ok(slab)
    }

    /// On a GPU, copies a small weight to `dtype` in one launch with its siblings, which the same pass is likely to
    /// use. False if that does not apply.
    fn convert_with_siblings(&self, dtype: DType) -> Result<bool> {
        let Session { backend, store, .. } = self.session;
        if backend.kernels().mixes_types() || store.offloads() {
            return Ok(false);
        }
        let mut room = CONVERTED_TOGETHER;
        let mut fits = |parameter: Parameter| {
            let placed = store.weight(parameter);
            let elements = placed.dims()[0].saturating_mul(placed.dims()[1]);
            let is_wanted = matches!(placed.form(), Form::Float(own) if own != dtype)
                && placed.slabs().len() == 1
                && elements <= room
                && !self.copies.0.borrow().contains_key(&(parameter, 0, dtype));
            room -= if is_wanted { elements } else { 0 };
            is_wanted
        };
        if !fits(self.parameter) {
            return Ok(false);
        }
        let siblings = store.parameters.siblings(self.parameter).filter(|&sibling| fits(sibling));
        let all: Vec<Parameter> = [self.parameter].into_iter().chain(siblings).collect();
        let mut pairs = Vec::new();
        for &parameter in &all {
            let placed = store.weight(parameter);
            pairs.push([placed.fetch(0..placed.dims()[0])?.array, backend.empty(placed.dims(), dtype)?]);
        }
        backend.run(CastAll(&pairs))?;
        let copies =
            all.into_iter().zip(pairs).map(|(parameter, [_, to])| ((parameter, 0, dtype), Slab::dense(to)));
        self.copies.0.borrow_mut().extend(copies);
        Ok(true)
    }

    /// All of a weight that is one slab, in f32.
    pub(crate) fn whole(&self) -> Result<Array> {
        self.session.backend.decode(self.slab(0..self.outputs(), DType::F32)?, DType::F32)
    }

    fn token_rows(&self) -> Option<&TokenRows> {
        self.session.store.parameters[self.parameter].token_rows.as_ref()
    }

    /// Visits all rows in order: each slab, or the parts of it and the trained rows that take the others' place.
    fn each_part(
        &self,
        dtype: DType,
        mut visit: impl FnMut(Range<usize>, &Slab) -> Result<()>,
    ) -> Result<()> {
        let Session { backend, store, .. } = self.session;
        self.placed().slabs().try_for_each(|rows| {
            let slab = self.slab(rows.clone(), dtype)?;
            let Some(trained) = self.token_rows() else { return visit(rows, &slab) };
            let mut part = |part: Range<usize>, array: &Array, first: usize| {
                let mut array = array.narrow(first..first + part.len())?;
                if !backend.kernels().mixes_types() {
                    array = backend.cast(array, dtype)?;
                }
                if part.is_empty() { Ok(()) } else { visit(part, &Slab::dense(array)) }
            };
            let mut start = rows.start;
            let overlaps = |run: &&Run| run.rows.start < rows.end && run.rows.end > rows.start;
            for run in trained.runs.iter().filter(overlaps) {
                let own = run.rows.start.max(rows.start)..run.rows.end.min(rows.end);
                part(start..own.start, &slab.array, start - rows.start)?;
                start = own.end;
                let first = run.slots().start + own.start - run.rows.start;
                part(own, store.array(trained.values), first)?;
            }
            part(start..rows.end, &slab.array, start - rows.start)
        })
    }

    /// For its product with `x`, in `x`'s type.
    pub(crate) fn room(&self, x: &Array) -> Result<Array> {
        let (backend, dims) = (self.session.backend, &self.output_dims(x));
        if self.is_unread { backend.sizer().empty(dims, x.dtype()) } else { backend.empty(dims, x.dtype()) }
    }

    /// `x Wᵀ + bias`, in `x`'s type.
    pub(crate) fn project(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        let out = self.room(x)?;
        self.project_into(x, bias, &out, false).map(|()| out)
    }

    /// `out = x Wᵀ + bias`, or that added to it.
    pub(crate) fn project_into(
        &self,
        x: &Array,
        bias: Option<&Array>,
        out: &Array,
        accumulate: bool,
    ) -> Result<()> {
        // Nothing will read a mere shape.
        if !self.session.backend.owns(out) {
            return Ok(());
        }
        self.each_part(x.dtype(), |rows, slab| {
            let bias = bias.map(|bias| bias.narrow(rows.clone())).transpose()?;
            let other = self.further.as_ref().map(|[_, weight]| weight.narrow(rows.clone())).transpose()?;
            let further = self.further.as_ref().zip(other.as_ref());
            let further = further.map(|([x, _], weight)| [x.matrix(), weight.matrix().t()]);
            let out = out.matrix().columns(rows);
            let bias = bias.as_ref();
            let product =
                SlabProduct { a: self.tokens(x), slab, transposed: true, bias, further, out, accumulate };
            let is_thin = self.session.is_decoding.get() && x.dtype() == DType::F32;
            if is_thin {
                self.session.backend.run(ThinProduct(product))
            } else {
                self.session.backend.run(product)
            }
        })
    }

    /// `dx = dy W`, or `dx += dy W`.
    pub(crate) fn project_back(&self, dy: &Array, dx: &Array, accumulate: bool) -> Result<()> {
        let backend = self.session.backend;
        if dx.dtype() != DType::F32 && (self.placed().slabs().len() > 1 || self.token_rows().is_some()) {
            // The slabs' terms are summed in f32, and rounded once.
            let sum = backend.empty(dx.dims(), DType::F32)?;
            self.project_back(dy, &sum, false)?;
            return if accumulate { backend.add_into(dx, &sum) } else { backend.overwrite(dx, &sum) };
        }
        self.each_part(dy.dtype(), |rows, slab| {
            let accumulate = accumulate || rows.start > 0;
            let further = self.further.as_ref().filter(|_| rows.start == 0);
            let further = further.map(|pair| pair.each_ref().map(Array::matrix));
            let (a, out) = (self.tokens(dy).columns(rows), dx.matrix());
            backend.run(SlabProduct { a, slab, transposed: false, bias: None, further, out, accumulate })
        })
    }

    /// `dW += dyᵀ x`, unless it is frozen.
    pub(crate) fn add_gradient(&self, x: &Array, dy: &Array) -> Result<()> {
        if let Some(trained) = self.token_rows() {
            let Some(gradient) = self.session.store.gradient(trained.values)? else { return Ok(()) };
            return trained.runs.iter().try_for_each(|run| {
                let (a, out) = (dy.matrix().columns(run.rows.clone()).t(), &gradient.narrow(run.slots())?);
                self.session.backend.run(Gemm { a, b: x.matrix(), bias: None, out, accumulate: true })
            });
        }
        self.session.store.put_in_gradient(self.parameter, |rows, out, accumulate| {
            let a = self.tokens(dy).columns(rows).t();
            self.session.backend.run(Gemm { a, b: x.matrix(), bias: None, out, accumulate })
        })
    }
}
