//! The budget on a GPU: a capped memory pool, whose counters are the meter.
//!
//! Candle allocates from the device's current pool, so making ours current caps its tensors too.

use std::cell::Cell;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute_enum::{
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as KEPT, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as RESERVED,
    CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as RESERVED_PEAK, CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED,
    CU_MEMPOOL_ATTR_USED_MEM_HIGH as USED_PEAK,
};
use candle_core::cuda::cudarc::driver::sys::{
    CUmemAllocationType, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUmemoryPool,
};

use crate::backend::cuda::reserve::Reserve;
use crate::memory::{Gauge, Reading};
use crate::{Bytes, Error, Result};

pub(super) struct PoolGauge {
    stream: Arc<CudaStream>,
    reserve: Reserve,
    /// The device's default pool until there is a budget, and then one of our own.
    pool: Cell<CUmemoryPool>,
    /// The budget that caps our own pool.
    budget: Cell<Option<Bytes>>,
    /// What earlier pools held when they were left, and the peak until the counters last started afresh.
    inherited: Cell<Bytes>,
    earlier_peak: Cell<Bytes>,
}

impl PoolGauge {
    pub(super) fn new(stream: Arc<CudaStream>, reserve: Reserve) -> Result<Self> {
        let context = stream.context();
        if !context.has_async_alloc() {
            return Err(Error::Input(
                "this GPU or driver has no memory pools, which a budget needs; use --device cpu".into(),
            ));
        }
        context.bind_to_thread().w()?;
        // SAFETY: the device is that of a live context.
        let pool = Cell::new(unsafe { device::get_default_mem_pool(context.cu_device()) }.w()?);
        let gauge = Self {
            stream,
            reserve,
            pool,
            budget: Cell::default(),
            inherited: Cell::default(),
            earlier_peak: Cell::default(),
        };
        gauge.set(USED_PEAK, Bytes::default())?;
        gauge.set(RESERVED_PEAK, Bytes::default())?;
        Ok(gauge)
    }

    /// Zero once the device has failed, which the next call that does work reports.
    fn get(&self, attribute: CUmemPool_attribute) -> Bytes {
        let mut value = 0u64;
        // SAFETY: the pool is live, and each attribute used here is a u64.
        let status = unsafe { mem_pool::get_attribute(self.pool.get(), attribute, (&raw mut value).cast()) };
        Bytes::new(status.map_or(0, |()| value))
    }

    fn set(&self, attribute: CUmemPool_attribute, value: Bytes) -> Result<()> {
        let mut value = value.get();
        // SAFETY: as for `get`.
        Ok(unsafe { mem_pool::set_attribute(self.pool.get(), attribute, (&raw mut value).cast()) }.w()?)
    }

    /// Gives the pool's idle blocks back to the GPU. Only frees that have been waited for count.
    fn trim(&self) -> Result<()> {
        self.stream.synchronize().w()?;
        // SAFETY: the pool is live.
        Ok(unsafe { mem_pool::trim_to(self.pool.get(), 0) }.w()?)
    }

    /// Moves to a new pool that is capped for `budget`, since a pool's cap cannot be changed.
    fn cap(&self, budget: Bytes) -> Result<()> {
        let context = self.stream.context();
        let peak = self.peak();
        let inherited = self.inherited.get() + self.get(RESERVED);
        // SAFETY: all zeros is a valid value of this C struct, and means no handles and no flags.
        let mut properties: CUmemPoolProps = unsafe { std::mem::zeroed() };
        properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        // SAFETY: a location is its type and then the ordinal, whose field's name depends on the toolkit.
        unsafe { (&raw mut properties.location).cast::<i32>().add(1).write(context.ordinal() as i32) };
        // The cap may also be address space that the pool sets aside, so an absurd budget is cut down.
        let size = Bytes::new(context.mem_get_info().w()?.1 as u64);
        properties.maxSize =
            self.reserve.pool_within(budget.min(size + size + self.reserve.total()) - inherited).get()
                as usize;
        // SAFETY: the properties are whole.
        let pool = unsafe { mem_pool::create(&raw const properties) }.w()?;
        self.destroy();
        self.pool.set(pool);
        self.budget.set(Some(budget));
        self.inherited.set(inherited);
        self.earlier_peak.set(peak);
        // SAFETY: the pool is live and belongs to this device.
        Ok(unsafe { device::set_mem_pool(context.cu_device(), pool) }.w()?)
    }

    /// Lets go of the pool, if it is ours. The device then allocates from its default one.
    fn destroy(&self) {
        if self.budget.take().is_some() {
            // SAFETY: the handle is not used again, and the driver keeps the pool until its last
            // tensor is freed. A failure here leaves nothing to be done.
            let _ = unsafe { mem_pool::destroy(self.pool.get()) };
        }
    }
}

impl Gauge for PoolGauge {
    fn is_host(&self) -> bool {
        false
    }

    fn overhead(&self) -> Bytes {
        self.reserve.total()
    }

    fn free(&self) -> Result<Bytes> {
        let (free, size) = self.stream.context().mem_get_info().w()?;
        let reserved = self.inherited.get() + self.get(RESERVED);
        Ok(self.reserve.largest_budget(Bytes::new(free as u64), reserved, Bytes::new(size as u64)))
    }

    fn held(&self) -> Bytes {
        self.reserve.total() + self.inherited.get() + self.get(USED)
    }

    fn peak(&self) -> Bytes {
        let pool = self.reserve.holding(self.get(USED_PEAK), self.get(RESERVED_PEAK));
        self.earlier_peak.get().max(self.inherited.get() + pool)
    }

    fn read(&self) -> Reading {
        // As in `get`, a device that has failed is reported by the next call that does work.
        let _ = self.stream.synchronize();
        self.earlier_peak.set(self.peak());
        let [allocated, peak_allocated, reserved, peak_reserved] = [USED, USED_PEAK, RESERVED, RESERVED_PEAK]
            .map(|counter| self.inherited.get() + self.get(counter));
        let _ = [USED_PEAK, RESERVED_PEAK].map(|peak| self.set(peak, Bytes::default()));
        Reading {
            allocated,
            peak_allocated: peak_allocated.max(allocated),
            reserved,
            peak_reserved: peak_reserved.max(reserved),
            outside: self.reserve.total(),
        }
    }

    fn settle(&self, predicted: Bytes, budget: Bytes) -> Result<()> {
        self.trim()?;
        // A lower budget keeps its pool: the weights live there, and the guard holds the new ceiling.
        if self.budget.get().is_none_or(|capped| capped < budget) {
            self.cap(budget)?;
        }
        self.set(KEPT, self.reserve.pool_within(predicted - self.inherited.get()))
    }
}

impl Drop for PoolGauge {
    fn drop(&mut self) {
        self.destroy();
    }
}
