//! TensorBoard's event files: framed records of protocol buffers, of which scalars need only six fields.

use std::io::{Result, Write};

use crc::{CRC_32_ISCSI, Crc};

const CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A protocol buffer being written. Field numbers are below 16, so a key is one byte.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn integer(self, field: u8, value: u64) -> Self {
        self.raw(&[field << 3]).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.raw(&[field << 3 | 1]).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, bytes: &[u8]) -> Self {
        self.raw(&[field << 3 | 2]).varint(bytes.len() as u64).raw(bytes)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.raw(&[field << 3 | 5]).raw(&value.to_le_bytes())
    }
}

/// Its length and its bytes, each followed by a masked checksum. One write, so that a kill rarely splits it.
fn record(out: &mut impl Write, Message(event): Message) -> Result<()> {
    let checked = |bytes: &[u8]| {
        let masked = CRC32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
        [bytes, &masked.to_le_bytes()].concat()
    };
    out.write_all(&[checked(&(event.len() as u64).to_le_bytes()), checked(&event)].concat())
}

/// `Event { wall_time, file_version }`, which every file starts with.
pub(super) fn header(out: &mut impl Write, time: f64) -> Result<()> {
    record(out, Message::default().double(1, time).bytes(3, b"brain.Event:2"))
}

/// `Event { wall_time, step, summary { value { tag, simple_value }.. } }`
pub(super) fn scalars(
    out: &mut impl Write,
    time: f64,
    step: u64,
    values: &[(&str, Option<f64>)],
) -> Result<()> {
    let mut summary = Message::default();
    for &(tag, value) in values {
        let Some(value) = value else { continue };
        summary = summary.bytes(1, &Message::default().bytes(1, tag.as_bytes()).float(2, value as f32).0);
    }
    record(out, Message::default().double(1, time).integer(2, step).bytes(5, &summary.0))
}
