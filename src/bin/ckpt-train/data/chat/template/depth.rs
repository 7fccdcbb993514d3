//! Refuses a template whose syntax tree would be so deep that compiling it overflows the stack.
//!
//! The engine bounds the nesting of brackets and blocks, but not chains such as `1 + 1 + ...` or of `elif`.

/// The longest expressions in real templates have a few hundred.
const MOST_TERMS: usize = 1000;

/// The number of words, strings and signs in the tag that `source` is just inside, and what follows the tag.
fn skip_tag<'a>(mut source: &'a str, end: &str) -> (usize, &'a str) {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let (mut terms, mut braces) = (0, 0_usize);
    loop {
        source = source.trim_start();
        let mut rest = source.chars();
        match rest.next() {
            None => return (terms, source),
            Some(_) if braces == 0 && source.starts_with(end) => return (terms, &source[end.len()..]),
            Some(quote @ ('"' | '\'')) => {
                while let Some(next) = rest.next().filter(|&next| next != quote) {
                    if next == '\\' {
                        rest.next();
                    }
                }
            }
            Some('{') => braces += 1,
            Some('}') => braces = braces.saturating_sub(1),
            Some(first) if is_in_word(first) => rest = source.trim_start_matches(is_in_word).chars(),
            Some(_) => {}
        }
        source = rest.as_str();
        terms += 1;
    }
}

pub(super) fn check(mut source: &str) -> Result<(), String> {
    let mut branches = 0;
    while let Some((_, rest)) = source.split_once('{') {
        let keyword = rest.get(1..).unwrap_or_default().trim_start_matches(['-', '+']).trim_start();
        let after = |end| rest.split_once(end).map_or("", |(_, after)| after);
        let terms;
        (terms, source) = match rest.chars().next() {
            Some('#') => (0, after("#}")),
            Some('%') if keyword.split(|c: char| !c.is_alphanumeric() && c != '_').next() == Some("raw") => {
                (0, after("endraw"))
            }
            Some('%') => {
                branches += usize::from(keyword.starts_with("elif"));
                skip_tag(&rest[1..], "%}")
            }
            Some('{') => skip_tag(&rest[1..], "}}"),
            _ => (0, rest),
        };
        if terms.max(branches) > MOST_TERMS {
            return Err(format!(
                "an expression or a chain of `elif` has more than {MOST_TERMS} parts; split it"
            ));
        }
    }
    Ok(())
}
