//! Which read comes next.

use std::collections::HashMap;

use super::region::{Extent, ExtentId};

/// Steps repeat themselves, so the next read is the one that last followed the two before it. Two are enough
/// to tell a forward from a backward. A wrong guess costs one read, and changes nothing.
#[derive(Default)]
pub(super) struct Forecast {
    recent: [ExtentId; 2],
    followers: HashMap<[ExtentId; 2], Extent>,
}

impl Forecast {
    /// Notes a read, and guesses the next.
    pub(super) fn after(&mut self, read: &Extent) -> Option<Extent> {
        self.followers.insert(self.recent, read.clone());
        self.recent = [self.recent[1], read.id()];
        self.followers.get(&self.recent).cloned()
    }
}
