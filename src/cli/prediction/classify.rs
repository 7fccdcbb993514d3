//! `ckpt-train predict`, for a classifier: the likeliest classes of each image file.

use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::json;
use tempfile::SpooledTempFile;

use super::inputs::{Inputs, file_name, temporary_file_fault};
use super::ranking::Ranking;
use super::request::{Loaded, Needs, Request};
use crate::cli::output::note;
use crate::config::Framing;
use crate::data::{Need, image_loading_bytes, load_image_within};
use crate::train::ForwardPass;
use crate::{Batch, Bytes, Error, Model, Result};

/// More names than fill this go to a temporary file.
const HELD_NAME_BYTES: usize = 128 << 10;

/// The images' names. They are all read first, since the plan needs room for the largest image.
struct Files {
    /// Each ends in a zero byte.
    names: SpooledTempFile,
    count: u64,
    size: [usize; 2],
    decoding_bytes: Bytes,
}

impl Files {
    fn gather(mut inputs: Inputs, size: [usize; 2]) -> Result<Self> {
        let mut names = BufWriter::new(SpooledTempFile::new(HELD_NAME_BYTES));
        let mut count = 0;
        let mut decoding_bytes = Bytes::default();
        while let Some(line) = inputs.next()? {
            let name = line.into_name()?;
            if name.is_empty() {
                continue;
            }
            names.write_all(&name).and_then(|()| names.write_all(&[0])).map_err(temporary_file_fault)?;
            count += 1;
            // An unreadable one is reported in its turn.
            let cost = image_loading_bytes(&file_name(name), size[0], size[1]).unwrap_or_default();
            decoding_bytes = decoding_bytes.max(cost);
        }
        let mut names = names.into_inner().map_err(|error| temporary_file_fault(error.into_error()))?;
        names.rewind().map_err(temporary_file_fault)?;
        Ok(Self { names, count, size, decoding_bytes })
    }
}

/// `model` goes from one image's bytes, `[1, height, width, 3]`, to its logits.
pub(in crate::cli) fn classify(request: &Request, inputs: Inputs, model: Model) -> Result<()> {
    let [classes, _] = request.task.sizes();
    let size = request.image_size();
    let arguments = inputs.memory;
    let files = Files::gather(inputs, size)?;
    let pass = ForwardPass::new(model, Batch::shaped(&[(DType::U8, vec![1, size[0], size[1], 3])])?);
    let needs = Needs {
        named: vec![arguments, Need::ImageDecoding.of(files.decoding_bytes.get())],
        // A class takes its logit and its rank.
        buffers: Bytes::new((16 * classes + 2 * HELD_NAME_BYTES) as u64),
        remedy: None,
    };
    let mut loaded = request.load(vec![pass], needs)?;
    let outcome = classify_all(&mut loaded, files, request.preprocessing().framing, request.top);
    loaded.answers.finish(outcome, loaded.inference.peak())
}

/// An image that cannot be read is named, and fails the command once the others are done.
fn classify_all(loaded: &mut Loaded, files: Files, framing: Framing, top: usize) -> Result<()> {
    let [height, width] = files.size;
    let mut unreadable = 0;
    for name in BufReader::new(files.names).split(0) {
        let file = file_name(name.map_err(temporary_file_fault)?);
        match load_image_within(&file, files.size, framing, files.decoding_bytes) {
            Ok(pixels) => classify_one(
                loaded,
                &file,
                Tensor::from_vec(pixels, (1, height, width, 3), &Device::Cpu)?,
                top,
            )?,
            Err(error) => {
                note(format_args!("error: {error}"));
                unreadable += 1;
                if loaded.answers.is_json {
                    loaded
                        .answers
                        .add_json(&json!({ "input": file.to_string_lossy(), "error": error.to_string() }))?;
                }
            }
        }
        if !loaded.answers.is_read() {
            break;
        }
    }
    match unreadable {
        0 => Ok(()),
        _ => Err(Error::Input(format!("{unreadable} of {} images could not be read", files.count))),
    }
}

fn classify_one(loaded: &mut Loaded, file: &Path, pixels: Tensor, top: usize) -> Result<()> {
    let Loaded { inference, labels, answers } = loaded;
    let (outputs, _) = inference.run(0, &Batch::new([pixels]))?;
    let logits = outputs[0].flatten_all()?.to_vec1()?;
    Ranking { logits: &logits, labels, top }.answer(&file.to_string_lossy(), answers)
}
