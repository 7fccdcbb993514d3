//! The settings that a trainer and a predictor take alike.

/// Their methods, for a builder with the fields `settings`, `loader`, `quantize` and `device`.
macro_rules! shared_setters {
    () => {
        /// The ceiling on memory; by default, what is free. On CPU, any other needs the [`Allocator`](crate::Allocator).
        pub fn budget(mut self, budget: impl Into<crate::Budget>) -> Self {
            self.settings.budget = budget.into();
            self
        }

        /// Which savings the planner may use.
        ///
        /// For a predictor, `baseline` and `amp` offload nothing, and in `baseline` and `checkpoint` an evaluator
        /// stays in f32. With no checkpoint it is in f32 too, but for `amp` and `both`.
        pub fn mode(mut self, mode: crate::Mode) -> Self {
            self.settings.mode = mode;
            self
        }

        /// By default, the CPU.
        pub fn device(self, device: &Device) -> Self {
            Self { device: device.clone(), ..self }
        }

        /// Writes nothing on standard error. Notices are still kept, for `notices()`.
        pub fn quiet(self, quiet: bool) -> Self {
            self.notices(if quiet { Notices::silent() } else { Notices::default() })
        }

        /// Where notices go, in place of standard error.
        pub fn notices(mut self, notices: Notices) -> Self {
            self.settings.notices = notices;
            self
        }

        /// Starts from a safetensors or PyTorch file, or a folder that holds one, instead of random weights.
        /// Tensors that the model has no use for are named in a notice.
        pub fn weights(mut self, weights: impl Into<Weights>) -> Self {
            self.loader.weights = Some(weights.into());
            self
        }

        /// As [`Self::weights`], from the variables that a `VarMap` has now. Training changes a copy of them.
        pub fn variables(self, variables: &candle_nn::VarMap) -> Self {
            self.weights(Weights::variables(variables))
        }

        /// Trains no parameter whose name starts with `prefix`. It then has no gradient or optimizer state.
        ///
        /// Here and wherever else the builder takes a prefix, a glob will do too: `*.bias`, `layers.[0-3]`.
        ///
        /// A predictor is told what training froze. If it froze anything, only that is quantised.
        pub fn freeze(mut self, prefix: impl Into<String>) -> Self {
            self.settings.tuning.freeze.push(prefix.into());
            self
        }

        /// How frozen matrices are held. By default they keep their file's type, which changes no result.
        ///
        /// A predictor of a checkpoint's adapter holds them as training did; if they were quantised then, any other
        /// way is refused.
        pub fn quantize(mut self, quantize: Quantize) -> Self {
            self.quantize = Some(quantize);
            self
        }

        /// Whether the planner may read frozen weights from their file as they are needed, and on a GPU keep state in
        /// the host's memory. It may by default, and does so only where the budget needs it. No result changes.
        pub fn offload(mut self, allowed: bool) -> Self {
            self.settings.offload.allowed = allowed;
            self
        }

        /// Lets the planner keep trained weights, gradients, optimizer state and activations on this folder's disk.
        /// They go in a file with no name, which is gone when the trainer is, however the process ends.
        ///
        /// A predictor keeps there the weights that cannot be read from a file as they are, such as quantised ones.
        pub fn offload_dir(mut self, folder: impl Into<PathBuf>) -> Self {
            self.settings.offload.folder = Some(folder.into());
            self
        }

        /// Leaves room in a CPU budget for what the rest of the program will hold, such as its data or earlier predictions.
        ///
        /// What it already holds at [`Self::build`] is counted without this.
        pub fn reserve(mut self, bytes: crate::Bytes) -> Self {
            self.settings.reserve = bytes;
            self
        }

        /// Says what the program's input takes, so that the minimum budget holds it and a refusal names it.
        pub fn host_use(mut self, host: crate::memory::HostUse) -> Self {
            self.settings.host = host;
            self
        }
    };
}
pub(crate) use shared_setters;
