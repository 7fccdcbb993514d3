//! `ckpt-train predict`, for a classifier: the likeliest classes of each image file.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use ckpt_train::{Batch, Bytes, Error, Model, Result};

use super::folders::Walk;
use super::inputs::Inputs;
use super::names::{HELD_NAME_BYTES, Names};
use super::ranking::{Ranking, answer_unreadable};
use super::request::{Batching, Needs, Request};
use crate::data::{Need, image_loading_bytes, load_image_within};
use crate::terminal::output::say;
use crate::text::counted;

/// The most images that are classified together. A pass rearranges all the filters, so one at a time is slow.
const IMAGES_AT_ONCE: usize = 16;

/// The images' names. They are all read first, since the plan needs room for the largest image.
struct Files {
    names: Names,
    decoding_bytes: Bytes,
    walk: Walk,
}

impl Files {
    fn gather(mut inputs: Inputs, size: [usize; 2]) -> Result<Self> {
        let mut names = Names::new();
        let mut decoding_bytes = Bytes::default();
        let mut walk = Walk::default();
        let mut add = |file: &Path| {
            // An unreadable one is reported in its turn.
            decoding_bytes = decoding_bytes.max(image_loading_bytes(file, size).unwrap_or_default());
            names.push(file)
        };
        while let Some(line) = inputs.next()? {
            match line.into_name()? {
                path if path.as_os_str().is_empty() => {}
                folder if folder.is_dir() => walk.each_image(&folder, &mut add)?,
                file => add(&file)?,
            }
        }
        Ok(Self { names, decoding_bytes, walk })
    }
}

/// `model` goes from images' bytes, `[N, height, width, 3]`, to their logits.
///
/// An image that cannot be read is named, and fails the command once the others are done.
pub(crate) fn classify(request: &Request, inputs: Inputs, model: Model) -> Result<()> {
    let [classes, _] = request.task.sizes();
    let size @ [height, width] = request.image_size();
    let image_bytes = height * width * 3;
    let arguments = inputs.memory;
    let files = Files::gather(inputs, size)?;
    let count = files.names.count;
    let batching = Batching {
        most: IMAGES_AT_ONCE.min(count as usize).max(1),
        // An image's name, any error that holds that, its pixels and its logits.
        row_bytes: Bytes::new((4 * HELD_NAME_BYTES + image_bytes + 4 * classes) as u64),
        passes: &|rows| {
            Ok(vec![(model.clone(), Batch::shaped(&[(DType::U8, vec![rows, height, width, 3])])?)])
        },
    };
    let needs = Needs {
        named: vec![arguments, Need::ImageDecoding.of(files.decoding_bytes.get())],
        // A class takes its logit and its rank.
        buffers: Bytes::new((16 * classes + 2 * HELD_NAME_BYTES + image_bytes + files.walk.bytes) as u64),
        remedy: None,
    };
    request.answer_batched(batching, needs, |predictor, labels, answers| {
        let framing = request.preprocessing().framing;
        let mut unreadable = 0;
        let mut names = files.names.read()?.peekable();
        while names.peek().is_some() && answers.is_read() {
            let mut pixels = Vec::with_capacity(predictor.rows() * image_bytes);
            let mut group = Vec::new();
            for file in names.by_ref().take(predictor.rows()) {
                let file = file?;
                let loaded = load_image_within(&file, size, framing, files.decoding_bytes);
                group.push((file, loaded.map(|own| pixels.extend(own))));
            }
            let mut logits = match group.iter().filter(|(_, loaded)| loaded.is_ok()).count() {
                0 => Vec::new(),
                rows => {
                    let pixels = Tensor::from_vec(pixels, (rows, height, width, 3), &Device::Cpu)?;
                    predictor.predict(&Batch::new([pixels]))?[0].to_vec2()?
                }
            }
            .into_iter();
            for (file, loaded) in group {
                if let Err(error) = loaded {
                    say(format_args!("error: {error}"));
                    unreadable += 1;
                    answer_unreadable(&file.to_string_lossy(), &error, answers)?;
                } else if let Some(logits) = &logits.next() {
                    Ranking { logits, labels, top: request.top, problem: request.task.problem() }
                        .answer(&file.to_string_lossy(), answers)?;
                }
            }
        }
        match (unreadable, files.walk.failed_folders) {
            (0, 0) => Ok(()),
            (0, folders) => {
                Err(Error::Input(format!("no image was read from {}", counted(folders, "folder"))))
            }
            _ => Err(Error::Input(format!("{unreadable} of {count} images could not be read"))),
        }
    })
}
