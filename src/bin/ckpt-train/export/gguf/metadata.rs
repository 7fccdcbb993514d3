//! The typed keys at the start of a GGUF file, version 3.

const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Entries, as they lie in the file.
#[derive(Default)]
pub(super) struct Metadata {
    pub count: u64,
    pub bytes: Vec<u8>,
}

pub(super) fn push_string(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

impl Metadata {
    fn begin(&mut self, key: &str, kind: u32) -> &mut Vec<u8> {
        self.count += 1;
        push_string(&mut self.bytes, key);
        self.bytes.extend(kind.to_le_bytes());
        &mut self.bytes
    }

    fn begin_list(&mut self, key: &str, kind: u32, length: usize) -> &mut Vec<u8> {
        let bytes = self.begin(key, ARRAY);
        bytes.extend(kind.to_le_bytes());
        bytes.extend((length as u64).to_le_bytes());
        bytes
    }

    pub(super) fn size(&mut self, key: &str, value: usize) {
        self.begin(key, U32).extend(u32::try_from(value).unwrap_or(u32::MAX).to_le_bytes());
    }

    pub(super) fn float(&mut self, key: &str, value: f32) {
        self.begin(key, F32).extend(value.to_le_bytes());
    }

    pub(super) fn flag(&mut self, key: &str, value: bool) {
        self.begin(key, BOOL).push(value.into());
    }

    pub(super) fn text(&mut self, key: &str, value: &str) {
        push_string(self.begin(key, STRING), value);
    }

    pub(super) fn texts(&mut self, key: &str, values: &[String]) {
        let bytes = self.begin_list(key, STRING, values.len());
        values.iter().for_each(|value| push_string(bytes, value));
    }

    pub(super) fn integers(&mut self, key: &str, values: &[i32]) {
        self.begin_list(key, I32, values.len()).extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    pub(super) fn floats(&mut self, key: &str, values: &[f32]) {
        self.begin_list(key, F32, values.len()).extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }
}
