//! chrF (Popović, 2015) of a whole corpus, with sacreBLEU's defaults: `nrefs:1|case:mixed|eff:yes|nc:6|nw:0|space:no`.

use std::cmp::Ordering;

/// The longest n-gram, in characters.
const ORDERS: usize = 6;
/// How many times as much recall counts as precision.
const BETA: f64 = 2.0;

/// The n-grams of one length.
#[derive(Clone, Copy, Default)]
struct Counts {
    output: u64,
    reference: u64,
    shared: u64,
}

#[derive(Default)]
pub(super) struct Chrf([Counts; ORDERS]);

/// Python also takes the four separators of ASCII for white space.
fn letters(text: &str) -> Vec<char> {
    text.chars().filter(|letter| !letter.is_whitespace() && !('\x1c'..='\x1f').contains(letter)).collect()
}

fn sorted_grams(letters: &[char], length: usize) -> Vec<&[char]> {
    let mut grams: Vec<_> = letters.windows(length).collect();
    grams.sort_unstable();
    grams
}

/// How many of one sorted list's entries can each be paired with an equal one of the other's.
fn shared(mut left: &[&[char]], mut right: &[&[char]]) -> u64 {
    let mut count = 0;
    while let Some((one, other)) = left.first().zip(right.first()) {
        let order = one.cmp(other);
        count += u64::from(order == Ordering::Equal);
        left = &left[usize::from(order.is_le())..];
        right = &right[usize::from(order.is_ge())..];
    }
    count
}

impl Chrf {
    pub(super) fn add(&mut self, output: &str, reference: &str) {
        let [output, reference] = [output, reference].map(letters);
        // An output's n-grams count only if its reference is long enough to have any.
        for (length, counts) in (1..=reference.len()).zip(&mut self.0) {
            let output = sorted_grams(&output, length);
            let reference = sorted_grams(&reference, length);
            counts.output += output.len() as u64;
            counts.reference += reference.len() as u64;
            counts.shared += shared(&output, &reference);
        }
    }

    /// From 0 to 100.
    pub(super) fn score(&self) -> f64 {
        let orders: Vec<&Counts> = self.0.iter().filter(|counts| counts.output > 0).collect();
        if orders.iter().all(|counts| counts.shared == 0) {
            return 0.0;
        }
        let mean_share_of = |all: fn(&Counts) -> u64| {
            let shares = orders.iter().map(|counts| counts.shared as f64 / all(counts) as f64);
            shares.sum::<f64>() / orders.len() as f64
        };
        let precision = mean_share_of(|counts| counts.output);
        let recall = mean_share_of(|counts| counts.reference);
        100.0 * (1.0 + BETA * BETA) * precision * recall / (BETA * BETA * precision + recall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each figure is `sacrebleu.corpus_chrf(outputs, [references]).score`, in sacreBLEU 2.6.0.
    #[test]
    fn scores_equal_sacrebleus() {
        let cases: &[(&[[&str; 2]], f64)] = &[
            (
                &[["the cat sat on the mat", "the cat is on the mat"], ["Hello, World", "hello world!"]],
                53.00163928991425,
            ),
            (
                &[
                    ["HH AH0 L OW1", "HH EH0 L OW1"],
                    ["B AE1 T", "B AE1 T"],
                    ["", "AY1"],
                    ["EY1 B IY1 S IY1", "EY1"],
                ],
                57.507357920173796,
            ),
            (&[["aaaaaaaa", "aaa"], ["abab", "abababab"]], 48.003264777140785),
            (&[["ab", "abc"], ["x", "x"]], 67.56756756756756),
            (&[["Grüße\u{a0}aus 東京 🙂", "Gruße aus\u{3000}東京都\u{1f}🙂"]], 52.32163616445956),
            (&[["same text", "same  text"]], 100.0),
            (&[["abc", "xyz"]], 0.0),
            (&[["", "abc"], ["abc", ""]], 0.0),
        ];
        for (pairs, expected) in cases {
            let mut chrf = Chrf::default();
            pairs.iter().for_each(|[output, reference]| chrf.add(output, reference));
            assert!((chrf.score() - expected).abs() < 1e-9, "{pairs:?}: {}", chrf.score());
        }
    }
}
