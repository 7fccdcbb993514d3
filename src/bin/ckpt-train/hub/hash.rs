//! Checks a download against its ETag, which the Hub makes from the file's content.

use std::fs::File;
use std::io::{Read, Result, Seek};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

/// A mirror may give a tag of its own making instead.
pub(super) fn is_hash(etag: &str) -> bool {
    matches!(etag.len(), 40 | 64) && etag.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// False if `etag` is a hash, and not that of `file`.
///
/// The Hub gives a large file's SHA-256, and a small one's id in git. Some mirrors give a plain SHA-1.
pub(super) fn fits(etag: &str, file: &File) -> Result<bool> {
    let is =
        |algorithm, prefix: &str| hash(algorithm, prefix, file).map(|hash| hash.eq_ignore_ascii_case(etag));
    Ok(match etag.len() {
        _ if !is_hash(etag) => true,
        64 => is(&SHA256, "")?,
        _ => is(&SHA1, &format!("blob {}\0", file.metadata()?.len()))? || is(&SHA1, "")?,
    })
}

fn hash(algorithm: &'static Algorithm, prefix: &str, mut file: &File) -> Result<String> {
    let mut context = Context::new(algorithm);
    context.update(prefix.as_bytes());
    file.rewind()?;
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn each_kind_of_hash_fits_its_file_and_no_other() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"abc").unwrap();
        let tags = [
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
            "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f",
            "A9993E364706816ABA3E25717850C26C9CD0D89D",
        ];
        assert_eq!(tags.map(|tag| fits(tag, &file).unwrap()), [true; 3]);
        file.write_all(b"d").unwrap();
        assert_eq!(tags.map(|tag| fits(tag, &file).unwrap()), [false; 3]);
        assert!(fits("a-mirrors-own", &file).unwrap());
    }
}
