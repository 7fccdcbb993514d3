//! Finds a model's names among a file's, under whatever a training script wrapped them in.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::entry::Entry;

/// What `torch.compile`, DDP, FSDP, activation checkpointing, Fabric and Opacus put into a name, at any depth.
const WRAPPERS: [&str; 8] = [
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
    "_module",
];
/// What scripts call the model that they train.
const MAIN_COPIES: [&str; 6] = ["", "model.", "net.", "network.", "backbone.", "student."];
/// Words in the names of the copies that they keep beside it. MoCo's is `encoder_k`.
const SIDE_COPIES: [&str; 8] = ["ema", "teacher", "swa", "avg", "ref", "momentum", "target", "k"];

/// The last parts of the names of tensors that hold nothing learnt. thop's profiler leaves the `total_` ones.
const BUFFERS: [&str; 11] = [
    "num_batches_tracked",
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "position_ids",
    "relative_position_index",
    "masked_bias",
    "attn_mask",
    "causal_mask",
    "total_ops",
    "total_params",
];

/// A tensor that a model has a use for.
pub(super) struct Wanted<'a> {
    pub name: &'a str,
    pub dims: &'a [usize],
}

/// How a stored tensor that was not chosen stands to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extra {
    /// One more of a numbered series of the model's, or one more weight in one of its layers or numbered blocks.
    OfAnotherModel,
    /// A counter, a mask or a table that a layer can make for itself.
    Buffer,
    /// A loss's buffer, another head, a second copy of the model...
    Beside,
}

/// The stored tensors with one prefix: for each wanted tensor's place, its place in the file.
type Group = BTreeMap<usize, usize>;

pub(super) struct Matches {
    /// The place in the file of each wanted tensor that it has.
    found: HashMap<String, usize>,
    /// What the chosen names start with, the commonest first.
    pub prefixes: Vec<String>,
    /// From each spelling of a wanted name to its place.
    spellings: HashMap<String, usize>,
    /// The spellings with their numbers masked.
    patterns: HashSet<String>,
    /// The spellings without their last part.
    layers: HashSet<String>,
}

fn unwrapped(name: &str) -> String {
    let mut parts: Vec<&str> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    // The first BERTs kept TensorFlow's names.
    match &mut parts[..] {
        [.., "LayerNorm", last @ "gamma"] => *last = "weight",
        [.., "LayerNorm", last @ "beta"] => *last = "bias",
        _ => {}
    }
    parts.join(".")
}

/// `layer1.12.conv2` gives `layer#.#.conv#`.
fn pattern(name: &str) -> String {
    let mut masked: Vec<char> = name.chars().map(|c| if c.is_ascii_digit() { '#' } else { c }).collect();
    masked.dedup_by(|a, b| *a == '#' && *b == '#');
    masked.into_iter().collect()
}

/// Each way to cut a name at the start of a dotted part, the shortest prefix first.
fn cuts(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let starts = name.match_indices('.').map(|(dot, _)| dot + 1);
    std::iter::once(0).chain(starts).map(|start| name.split_at(start))
}

/// Which of two prefixes that fit equally well to prefer: the lower.
fn rank(prefix: &str) -> usize {
    let is_side_copy = prefix.split(['.', '_']).any(|word| SIDE_COPIES.contains(&word));
    let usual = MAIN_COPIES.iter().position(|&main| main == prefix);
    usual.unwrap_or(MAIN_COPIES.len() + usize::from(is_side_copy))
}

impl Matches {
    /// A file may leave one of `optional_prefixes` out of a wanted name.
    pub(crate) fn find(stored: &[Entry], wanted: &[Wanted], optional_prefixes: &[&str]) -> Self {
        let mut spellings = HashMap::new();
        for (place, tensor) in wanted.iter().enumerate() {
            let name = unwrapped(tensor.name);
            if let Some(short) = optional_prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) {
                spellings.entry(short.to_owned()).or_insert(place);
            }
            spellings.insert(name, place);
        }
        let mut matches = Self {
            found: HashMap::new(),
            prefixes: Vec::new(),
            patterns: spellings.keys().map(|name| pattern(name)).collect(),
            layers: spellings.keys().filter_map(|name| Some(name.rsplit_once('.')?.0.into())).collect(),
            spellings,
        };
        for (prefix, group) in matches.groups(stored, wanted) {
            if matches.prefixes.is_empty() || matches.is_completed_by(&group, stored, wanted) {
                matches.found.extend(group.iter().map(|(&place, &index)| (wanted[place].name.into(), index)));
                matches.prefixes.push(prefix);
            }
        }
        matches
    }

    /// The stored names that end in a wanted one, by what comes before that. The likeliest group is first.
    fn groups(&self, stored: &[Entry], wanted: &[Wanted]) -> Vec<(String, Group)> {
        let exact: HashMap<&str, usize> = wanted.iter().map(|tensor| tensor.name).zip(0..).collect();
        let mut groups = BTreeMap::<String, Group>::new();
        for (index, tensor) in stored.iter().enumerate() {
            if let Some(&place) = exact.get(&*tensor.name) {
                groups.entry(String::new()).or_default().insert(place, index);
                continue;
            }
            let name = unwrapped(&tensor.name);
            // The cut comes first, so that a deeper model's `layer1.2.conv1` is not taken for the stem's `conv1`.
            let Some((prefix, rest)) = cuts(&name).find(|cut| self.patterns.contains(&pattern(cut.1))) else {
                continue;
            };
            if let Some(&place) = self.spellings.get(rest) {
                groups.entry(prefix.into()).or_default().entry(place).or_insert(index);
            }
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_cached_key(|(prefix, group)| {
            let fits = |&(&place, &index): &(&usize, &usize)| stored[index].shape == wanted[place].dims;
            (Reverse(group.iter().filter(fits).count()), Reverse(group.len()), rank(prefix), prefix.len())
        });
        groups
    }

    /// Whether `group` is another part of the same model, and not a second copy of it or a namesake.
    fn is_completed_by(&self, group: &Group, stored: &[Entry], wanted: &[Wanted]) -> bool {
        group.iter().all(|(&place, &index)| {
            // The first dimension may count other classes or tokens.
            let is_alike = stored[index].shape.get(1..) == wanted[place].dims.get(1..);
            is_alike && !self.found.contains_key(wanted[place].name)
        })
    }

    /// The place in the file of the wanted tensor called `name`.
    pub(crate) fn get(&self, name: &str) -> Option<usize> {
        self.found.get(name).copied()
    }

    /// The places in the file of all that were found.
    pub(super) fn chosen(&self) -> HashSet<usize> {
        self.found.values().copied().collect()
    }

    /// What a stored tensor is, given that it was not chosen.
    pub(super) fn classify(&self, stored: &Entry) -> Extra {
        let name = unwrapped(&stored.name);
        // GPT-2 and its like call their causal mask a bias.
        let is_mask = name.ends_with(".bias") && matches!(stored.shape[..], [1, 1, _, _]);
        if is_mask || BUFFERS.contains(&name.rsplit('.').next().unwrap_or_default()) {
            return Extra::Buffer;
        }
        let stripped = self.prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix));
        let Some(name) = stripped.min_by_key(|rest| rest.len()) else { return Extra::Beside };
        if self.spellings.contains_key(name) {
            return Extra::Beside;
        }
        let is_layer = |prefix: &str| self.layers.contains(prefix.trim_end_matches('.'));
        let is_learnt = |rest: &str| ["weight", "bias", "lora_"].iter().any(|start| rest.starts_with(start));
        let extends_a_layer = cuts(name).any(|(prefix, rest)| is_layer(prefix) && is_learnt(rest));
        if extends_a_layer || self.patterns.contains(&pattern(name)) {
            return Extra::OfAnotherModel;
        }
        let ends_in_number = |prefix: &&str| pattern(prefix).ends_with(".#.");
        let block = cuts(name).map(|cut| cut.0).find(ends_in_number);
        let is_models = |block: &str| self.layers.iter().any(|layer| layer.starts_with(block));
        if block.is_some_and(is_models) { Extra::OfAnotherModel } else { Extra::Beside }
    }
}
