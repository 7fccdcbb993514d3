//! An operation of your own, with its own backward. [`Foreign::operation`](super::Foreign::operation) makes it a layer.
//!
//! ```
//! # mod example { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/library/doctest.rs")); }
//! # use example::*;
//! use ckpt_train::layers::custom::{Backward, Forward, Operation};
//! # #[global_allocator] static ALLOCATOR: Allocator = Allocator::new();
//!
//! /// `gain * x`
//! struct Scale(Tensor);
//!
//! impl Operation for Scale {
//!     fn forward(&self, pass: &mut Forward, inputs: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
//!         pass.save(&inputs[0]);
//!         Ok(vec![inputs[0].broadcast_mul(&self.0)?])
//!     }
//!
//!     fn backward(&self, pass: &mut Backward, saved: &[Tensor], dy: &[Tensor]) -> candle_core::Result<()> {
//!         pass.input(0, || dy[0].broadcast_mul(&self.0))?;
//!         pass.parameter("gain", || (&dy[0] * &saved[0])?.sum(0))
//!     }
//! }
//!
//! # fn main() -> Result<()> {
//! let mut parameters = Parameters::new();
//! let scale = Foreign::operation(&mut parameters, "scale", |vb| Ok(Scale(vb.get(8, "gain")?)))?;
//! # run(parameters, [floats(&[2, 8])], move |cx, [x]| {
//! // In a block, with x: [2, 8]
//! let y = scale.forward(cx, x)?;
//! # cx.add_loss(y) })
//! # }
//! ```

use candle_core::{DType, Result, Shape, Tensor, bail};

/// A function of tensors that knows its own gradient.
///
/// Candle records no graph of it, so only what [`Forward::save`] is given stays until the backward.
/// It is built anew for the forward and for the backward, and each finds its parameters in `self`.
pub trait Operation {
    /// The outputs. It must give the same ones whenever it runs again on the same inputs, or its block
    /// is never recomputed.
    fn forward(&self, pass: &mut Forward, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Gives `pass` the gradient of each float input and each parameter, from what the forward `saved` and
    /// the gradient of each output. That of an output which no loss depends on is zero.
    fn backward(&self, pass: &mut Backward, saved: &[Tensor], output_gradients: &[Tensor]) -> Result<()>;
}

/// What an operation's forward can ask and tell.
#[derive(Debug)]
pub struct Forward {
    pub(super) training: bool,
    /// `None` if no backward will follow.
    pub(super) saved: Option<Vec<Tensor>>,
}

impl Forward {
    /// False during evaluation and prediction.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// Keeps `tensor` for the backward, if this pass has one. An input or an output is not copied.
    pub fn save(&mut self, tensor: &Tensor) {
        if let Some(saved) = &mut self.saved {
            saved.push(tensor.detach());
        }
    }
}

/// A parameter or an input, and its gradient so far.
#[derive(Clone, Debug)]
pub(super) struct Leaf {
    /// A parameter's, as it was asked for.
    pub name: Option<String>,
    pub shape: Shape,
    /// Of its gradient. `None` if it needs none.
    pub dtype: Option<DType>,
    pub gradient: Option<Tensor>,
}

impl Leaf {
    fn add(&mut self, what: &str, term: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        let Some(dtype) = self.dtype else { return Ok(()) };
        let term = term()?;
        if *term.shape() != self.shape {
            bail!("{what} has shape {:?}, but its gradient has {:?}", self.shape.dims(), term.dims());
        }
        let term = term.detach().to_dtype(dtype)?.contiguous()?;
        self.gradient = Some(match self.gradient.take() {
            Some(sum) => (sum + term)?,
            None => term,
        });
        Ok(())
    }
}

/// Gathers the gradients that an operation's backward gives. Each is computed only if it is needed.
#[derive(Debug)]
pub struct Backward {
    /// The parameters, then the inputs.
    pub(super) leaves: Vec<Leaf>,
}

impl Backward {
    /// Adds `gradient()` to that of the input at `index`, unless nothing before it is trained.
    pub fn input(&mut self, index: usize, gradient: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        match self.leaves.iter_mut().filter(|leaf| leaf.name.is_none()).nth(index) {
            Some(leaf) => leaf.add(&format!("input {index}"), gradient),
            None => bail!("there is no input {index}; the first is 0"),
        }
    }

    /// Adds `gradient()` to that of a parameter, unless it is frozen. `name` is as the operation asked its
    /// `VarBuilder` for it, without the layer's own name.
    pub fn parameter(&mut self, name: &str, gradient: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        if let Some(leaf) = self.leaves.iter_mut().find(|leaf| leaf.name.as_deref() == Some(name)) {
            return leaf.add(&format!("`{name}`"), gradient);
        }
        let names: Vec<&str> = self.leaves.iter().filter_map(|leaf| leaf.name.as_deref()).collect();
        bail!("it has no parameter `{name}`; it asked for {names:?}")
    }
}
