//! What a user meant by a word that is not known. No suggestion is better than a far-fetched one.

/// What other tools call the same thing.
const SYNONYMS: [[&str; 2]; 3] = [["learningrate", "lr"], ["type", "kind"], ["pretrained", "weights"]];
/// Words that other tools add to a name, as in `num_epochs` and `hidden_size`.
const FILLERS: [&str; 6] = ["num", "n", "max", "size", "dim", "path"];
/// The fewest letters that may stand for a longer word.
const SHORTEST_PREFIX: usize = 4;

/// A name in lower case with no separators: whole, and without its filler words.
fn spellings(name: &str) -> [String; 2] {
    let name = name.to_lowercase();
    let words = name.split(['_', '-', ' ']);
    let whole: String = words.clone().collect();
    let synonym = SYNONYMS.iter().find(|pair| pair[0] == whole).map(|pair| pair[1].into());
    let core = synonym.unwrap_or_else(|| words.filter(|word| !FILLERS.contains(word)).collect());
    [whole, core]
}

/// How many slips lie between the two, if they are near at all: one in three letters, and two at most.
fn slips(given: &str, known: &str) -> Option<usize> {
    let [given, given_core] = spellings(given);
    let [known, known_core] = spellings(known);
    if given == known || (given_core == known_core && !known_core.is_empty()) {
        return Some(0);
    }
    let allowed = (given.chars().count().min(known.len()) / 3).clamp(1, 2);
    let edits = strsim::damerau_levenshtein(&given, &known);
    let is_cut_short = given.len() >= SHORTEST_PREFIX && known.starts_with(&given);
    // With two letters, any edit makes another word.
    let is_another_word = given.len().max(known.len()) <= 2;
    if edits <= allowed && !is_another_word { Some(edits) } else { is_cut_short.then_some(3) }
}

/// The one of `known` that `given` is a slip of, if any is.
pub(crate) fn near_miss<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let near = known.into_iter().filter_map(|word| Some((slips(given, word)?, word)));
    near.min_by_key(|entry| entry.0).map(|entry| entry.1)
}

/// Whether `given` is `known` in another spelling, with no slip.
pub(super) fn is_spelling_of(given: &str, known: &str) -> bool {
    slips(given, known) == Some(0)
}
