//! A seq2seq's greedy decoding: the encoder runs once, and then the decoder once for each word.

use candle_core::{D, DType, Device, Tensor};
use ckpt_train::models::seq2seq::{END, PAD, Seq2Seq};
use ckpt_train::{Batch, Predictor, Result};

use crate::prediction::{Pass, Translator};

/// Indices into [`Translator::forward_passes`].
const ENCODE: usize = 0;
const STEP: usize = 1;

impl Translator for Seq2Seq {
    fn longest_source(&self) -> usize {
        self.lengths[0]
    }

    fn forward_passes(&self, rows: usize) -> Result<Vec<Pass>> {
        let length = self.lengths[0];
        let source = (DType::U32, vec![length, rows]);
        let step_inputs = [
            (DType::U32, vec![1, rows]),
            (DType::F32, vec![rows, self.hidden]),
            (DType::F32, vec![length, rows, self.attention]),
            (DType::F32, vec![length, rows, 2 * self.hidden]),
            source.clone(),
        ];
        Ok(vec![
            (self.encoder()?, Batch::shaped(&[source])?),
            (self.decoder()?, Batch::shaped(&step_inputs)?),
        ])
    }

    fn targets(&self, predictor: &Predictor, sources: &[&[u32]]) -> Result<Vec<Vec<u32>>> {
        let Some(length) = sources.iter().map(|ids| ids.len()).max() else { return Ok(Vec::new()) };
        let rows = sources.len();
        let ids = (0..length).flat_map(|time| sources.iter().map(move |ids| *ids.get(time).unwrap_or(&PAD)));
        let source = Tensor::from_vec(ids.collect(), (length, rows), &Device::Cpu)?;
        let mut memory = predictor.predict_with(ENCODE, &Batch::new([source.clone()]))?;
        let mut state = memory.remove(0);
        memory.push(source);

        let mut targets = vec![Vec::new(); rows];
        let mut ended = vec![false; rows];
        let mut words = vec![END; rows];
        for _ in 0..self.lengths[1] {
            let inputs = [Tensor::from_vec(words, (1, rows), &Device::Cpu)?, state];
            let mut outputs =
                predictor.predict_with(STEP, &Batch::new(inputs.into_iter().chain(memory.clone())))?;
            state = outputs.remove(0);
            words = outputs[0].argmax(D::Minus1)?.flatten_all()?.to_vec1()?;
            for (row, &word) in words.iter().enumerate() {
                ended[row] |= word == END;
                targets[row].extend((!ended[row]).then_some(word));
            }
            if !ended.contains(&false) {
                break;
            }
        }
        Ok(targets)
    }
}
