//! The transfers of one model, in order.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;

use super::file::OffloadFile;
use super::flight::Flight;
use super::forecast::Forecast;
use super::region::{Backing, Extent, Place, Region};
use super::worker::Worker;
use crate::backend::array::Array;
use crate::backend::cuda::bus::Direction;
use crate::backend::executor::{Backend, get_or_try_init};
use crate::backend::meter::{Account, Lease};
use crate::error::require;
use crate::{Error, Result};

/// The cost table: the time that a transfer adds to a step, most of it being hidden behind the arithmetic.
mod nanoseconds {
    pub(super) const PER_TRANSFER: f64 = 10_000.0;
    pub(super) const PER_HOST_BYTE: f64 = 0.02;
    /// Of weights, which the system is likely to have cached.
    pub(super) const PER_FILE_BYTE: f64 = 0.08;
    pub(super) const PER_BYTE_READ: f64 = 0.12;
    pub(super) const PER_BYTE_WRITTEN: f64 = 0.3;
    /// The factor for a transfer that is waited for at once, and for a disk's wear on top of that.
    pub(super) const UNHIDDEN_HOST: f64 = 2.0;
    pub(super) const UNHIDDEN_DISK: f64 = 6.0;
}

/// What a sizer has been asked to move.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub read: u64,
    pub written: u64,
    pub nanoseconds: u64,
}

impl Traffic {
    /// Adds `other`, this many `times`.
    pub(crate) fn add(&mut self, other: Self, times: u64) {
        self.read = self.read.saturating_add(other.read.saturating_mul(times));
        self.written = self.written.saturating_add(other.written.saturating_mul(times));
        self.nanoseconds = self.nanoseconds.saturating_add(other.nanoseconds.saturating_mul(times));
    }
}

pub(crate) struct Transfers {
    pub backend: Backend,
    /// For [`Place::Disk`].
    folder: Option<PathBuf>,
    scratch: OnceCell<Arc<OffloadFile>>,
    /// The most that is being read ahead, and written behind. A sizer counts both as always full.
    buffers: Cell<[u64; 2]>,
    counted: Cell<Option<Lease>>,
    ahead: RefCell<Option<Flight>>,
    behind: RefCell<VecDeque<Flight>>,
    forecast: RefCell<Forecast>,
    /// By owner. Only a sizer keeps it.
    traffic: RefCell<BTreeMap<usize, Traffic>>,
    worker: OnceCell<Worker>,
}

impl Transfers {
    pub(crate) fn new(backend: &Backend, folder: Option<PathBuf>) -> Self {
        Self {
            backend: backend.clone(),
            folder,
            scratch: OnceCell::new(),
            buffers: Cell::default(),
            counted: Cell::default(),
            ahead: RefCell::default(),
            behind: RefCell::default(),
            forecast: RefCell::default(),
            traffic: RefCell::default(),
            worker: OnceCell::new(),
        }
    }

    /// Ends all transfers, and sets how many bytes may be read ahead and written behind from now on.
    pub(crate) fn set_buffers(&self, ahead: u64, behind: u64) -> Result<()> {
        self.settle()?;
        self.forecast.take();
        self.buffers.set([ahead, behind]);
        if self.backend.is_sizing() {
            self.counted
                .set(Some(self.backend.charging(Account::WEIGHTS, || self.backend.count(ahead + behind))));
        }
        Ok(())
    }

    /// Runs `work` with both buffers taken up, so that it holds the most that any step will. Its transfers are
    /// each waited for.
    pub(crate) fn with_full_buffers(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.settle()?;
        let fill = |room: u64| {
            // The longest array that fits, found a bit at a time.
            let fits = |len: u64| self.backend.kernels().footprint(len) <= room;
            let bits = (0..=room.ilog2()).rev().map(|bit| 1 << bit);
            let len = bits.fold(0, |len, bit| if fits(len | bit) { len | bit } else { len });
            self.array(len as usize, DType::U8, Account::WEIGHTS)
        };
        let rooms = self.buffers.get().into_iter().filter(|&room| room > 0);
        let _held = rooms.map(fill).collect::<Result<Vec<_>>>()?;
        let buffers = self.buffers.take();
        let outcome = work();
        self.buffers.set(buffers);
        outcome
    }

    /// `bytes` of zeros on the host or the disk. In a [`Place::File`], a stand-in until that is known.
    pub(crate) fn allocate(
        &self,
        place: Place,
        owner: usize,
        account: Account,
        bytes: u64,
    ) -> Result<Rc<Region>> {
        let backing = match (place, self.backend.kernels().bus(), &self.folder) {
            _ if self.backend.is_sizing() || place == Place::File || bytes == 0 => Backing::Absent,
            (Place::Host, Some(bus), _) => Backing::Pinned(bus.pin(bytes as usize)?),
            (Place::Disk, _, Some(folder)) => {
                let file = get_or_try_init(&self.scratch, || OffloadFile::scratch(folder).map(Arc::new))?;
                Backing::File(file.clone(), file.grow(bytes)?)
            }
            _ => return Err(Error::Model(format!("nothing can be offloaded to {place:?} here"))),
        };
        Ok(Rc::new(Region { place, owner, account, bytes, backing }))
    }

    /// `bytes` of a file of weights, from `offset` on.
    pub(crate) fn in_file(file: Arc<OffloadFile>, offset: u64, owner: usize, bytes: u64) -> Rc<Region> {
        let backing = Backing::File(file, offset);
        Rc::new(Region { place: Place::File, owner, account: Account::WEIGHTS, bytes, backing })
    }

    /// By owner, since this was last called.
    pub(crate) fn take_traffic(&self) -> BTreeMap<usize, Traffic> {
        self.traffic.take()
    }

    /// What it takes to [`Self::lend`] `bytes` to `place`, to read them when they are needed, and to read them early.
    pub(crate) fn round_trip(place: Place, bytes: u64) -> [u64; 3] {
        [(Direction::Out, true), (Direction::In, false), (Direction::In, true)]
            .map(|(direction, is_hidden)| Self::nanoseconds(place, direction, bytes, is_hidden))
    }

    fn nanoseconds(place: Place, direction: Direction, bytes: u64, is_hidden: bool) -> u64 {
        use nanoseconds::*;
        let (per_byte, unhidden) = match (place, direction) {
            (Place::Host, _) => (PER_HOST_BYTE, UNHIDDEN_HOST),
            (Place::File, _) => (PER_FILE_BYTE, UNHIDDEN_DISK),
            (_, Direction::In) => (PER_BYTE_READ, UNHIDDEN_DISK),
            (_, Direction::Out) => (PER_BYTE_WRITTEN, UNHIDDEN_DISK),
        };
        (PER_TRANSFER + bytes as f64 * per_byte * if is_hidden { 1.0 } else { unhidden }) as u64
    }

    /// Counts a transfer in a sizer.
    fn price(&self, direction: Direction, extent: &Extent, is_hidden: bool) {
        let bytes = extent.bytes();
        let nanoseconds = Self::nanoseconds(extent.region.place, direction, bytes, is_hidden);
        self.backend.add_nanoseconds(nanoseconds);
        let one = match direction {
            Direction::In => Traffic { read: bytes, written: 0, nanoseconds },
            Direction::Out => Traffic { read: 0, written: bytes, nanoseconds },
        };
        self.traffic.borrow_mut().entry(extent.region.owner).or_default().add(one, self.backend.rounds());
    }

    fn worker(&self) -> Result<&Worker> {
        get_or_try_init(&self.worker, Worker::start)
    }

    fn array(&self, len: usize, dtype: DType, account: Account) -> Result<Array> {
        self.backend.unlisted(|| self.backend.charging(account, || self.backend.empty(&[len], dtype)))
    }

    fn start_read(&self, extent: &Extent) -> Result<Flight> {
        let array = self.array(extent.len, extent.dtype, extent.region.account)?;
        // SAFETY: the array is new, and is handed on only once the flight has finished.
        unsafe { Flight::start(&self.backend, || self.worker(), Direction::In, extent.clone(), array) }
    }

    /// A new flat array of `extent`'s elements. The read that is likely to follow is started, if it has to wait for something.
    pub(crate) fn read(&self, extent: &Extent) -> Result<Array> {
        if self.backend.is_sizing() {
            self.price(Direction::In, extent, true);
            return self.array(extent.len, extent.dtype, extent.region.account);
        }
        let guessed = self.ahead.take().filter(|flight| flight.extent.id() == extent.id());
        let mut flight = guessed.map_or_else(|| self.start_read(extent), Ok)?;
        let [room, _] = self.buffers.get();
        let next = self.forecast.borrow_mut().after(extent);
        let next = next.filter(|next| self.backend.kernels().footprint(next.bytes()) <= room);
        let next = next.filter(|next| self.backend.has_host() || !next.is_at_hand());
        self.ahead.replace(next.map(|next| self.start_read(&next)).transpose()?);
        flight.finish()?;
        Ok(flight.array.clone())
    }

    /// As [`Self::read`], for an extent that differs from step to step, and so cannot be read ahead.
    pub(crate) fn read_now(&self, extent: &Extent) -> Result<Array> {
        if self.backend.is_sizing() {
            self.price(Direction::In, extent, false);
            return self.array(extent.len, extent.dtype, extent.region.account);
        }
        let mut flight = self.start_read(extent)?;
        flight.finish()?;
        Ok(flight.array.clone())
    }

    /// Fills `array` with all of `region`, unless that would take a copy of it on the host.
    pub(crate) fn read_into(&self, region: Rc<Region>, array: &Array) -> Result<bool> {
        if self.backend.has_host() || array.is_empty() || array.fixed_address().is_none() {
            return Ok(false);
        }
        let extent = Extent { region, start: 0, len: array.len(), dtype: array.dtype() };
        // SAFETY: the flight ends here, and an array with a fixed address is used by one thread.
        let flight =
            unsafe { Flight::start(&self.backend, || self.worker(), Direction::In, extent, array.clone()) };
        flight?.finish().map(|()| true)
    }

    /// Starts a read whose extent is known long before its elements are needed.
    pub(crate) fn read_early(&self, extent: &Extent) -> Result<Flight> {
        if self.backend.is_sizing() {
            self.price(Direction::In, extent, true);
        }
        self.start_read(extent)
    }

    /// Starts writing `array` to `extent`, while others go on reading it.
    ///
    /// # Safety
    /// Nothing may write its elements until the flight has ended.
    pub(crate) unsafe fn lend(&self, extent: &Extent, array: Array) -> Result<Flight> {
        if self.backend.is_sizing() {
            self.price(Direction::Out, extent, true);
        }
        // SAFETY: the caller's contract.
        unsafe { self.start_write(extent, array) }
    }

    /// Starts writing `array` to `extent`. It is waited for if others can see it, or if the buffer is too small.
    pub(crate) fn write(&self, extent: &Extent, array: Array) -> Result<()> {
        if self.backend.is_sizing() {
            self.price(Direction::Out, extent, true);
            return Ok(());
        }
        let [_, room] = self.buffers.get();
        if !array.is_sole() || array.allocation().1 > room {
            return self.write_now(extent, array);
        }
        let mut behind = self.behind.borrow_mut();
        let mut queued: u64 = behind.iter().map(|flight| flight.array.allocation().1).sum();
        while queued + array.allocation().1 > room
            && let Some(mut oldest) = behind.pop_front()
        {
            queued -= oldest.array.allocation().1;
            oldest.finish()?;
        }
        // SAFETY: nothing else holds the array.
        behind.push_back(unsafe { self.start_write(extent, array) }?);
        Ok(())
    }

    pub(crate) fn write_now(&self, extent: &Extent, array: Array) -> Result<()> {
        if self.backend.is_sizing() {
            self.price(Direction::Out, extent, false);
            return Ok(());
        }
        // SAFETY: the flight ends here, and an array is used by one thread unless it is exposed, when it is copied.
        unsafe { self.start_write(extent, array) }?.finish()
    }

    /// # Safety
    /// As for [`Flight::start`].
    unsafe fn start_write(&self, extent: &Extent, array: Array) -> Result<Flight> {
        require!(extent.region.place != Place::File, "a file of weights is never written to");
        self.ahead.borrow_mut().take_if(|flight| flight.extent.overlaps(extent));
        // SAFETY: the caller's contract.
        unsafe { Flight::start(&self.backend, || self.worker(), Direction::Out, extent.clone(), array) }
    }

    /// Waits for the writes, and gives the first failure.
    pub(crate) fn flush(&self) -> Result<()> {
        self.behind.take().iter_mut().try_for_each(Flight::finish)
    }

    /// Ends every transfer, so that the host may touch any region.
    fn settle(&self) -> Result<()> {
        self.ahead.take();
        self.flush()?;
        match self.backend.kernels().bus() {
            Some(bus) if !self.backend.is_sizing() => bus.synchronise(),
            _ => Ok(()),
        }
    }

    /// Fills `bytes` from `region`, from the byte `start` on.
    pub(crate) fn load(&self, region: &Region, start: u64, bytes: &mut [u8]) -> Result<()> {
        match self.host_side(region, start, bytes.len())? {
            HostSide::File(file, offset) => file.read(bytes, offset),
            HostSide::Memory(address) => {
                // SAFETY: `host_side` has checked the bounds, and no copy is running.
                bytes.copy_from_slice(unsafe { std::slice::from_raw_parts(address, bytes.len()) });
                Ok(())
            }
        }
    }

    /// Overwrites `region` from the byte `start` on.
    pub(crate) fn store(&self, region: &Region, start: u64, bytes: &[u8]) -> Result<()> {
        require!(region.place != Place::File, "a file of weights is never written to");
        match self.host_side(region, start, bytes.len())? {
            HostSide::File(file, offset) => file.write(bytes, offset),
            HostSide::Memory(address) => {
                // SAFETY: as in `load`.
                unsafe { std::slice::from_raw_parts_mut(address, bytes.len()) }.copy_from_slice(bytes);
                Ok(())
            }
        }
    }

    fn host_side<'a>(&self, region: &'a Region, start: u64, len: usize) -> Result<HostSide<'a>> {
        require!(start.saturating_add(len as u64) <= region.bytes, "an offloaded tensor has no byte {start}");
        self.settle()?;
        match &region.backing {
            Backing::File(file, offset) => Ok(HostSide::File(file, offset + start)),
            Backing::Pinned(pinned) => Ok(HostSide::Memory((pinned.address() + start as usize) as *mut u8)),
            Backing::Absent => Err(Error::Model("an offloaded tensor is used before it is loaded".into())),
        }
    }
}

enum HostSide<'a> {
    File(&'a OffloadFile, u64),
    Memory(*mut u8),
}
