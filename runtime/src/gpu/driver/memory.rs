//! Memory that kernels can reach.

use std::sync::atomic::AtomicU32;

use super::{Allocation, Device, DevicePtr, DriverError, DriverResult, Memory, Stream, Transfer, note_release};

/// A value that can be copied to and from a card as bytes.
///
/// # Safety
///
/// It has no padding, and every bit pattern is valid.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty)*) => {$(
        // SAFETY: a number has no padding and no invalid bit pattern.
        unsafe impl Plain for $type {}
    )*};
}
plain!(u8 i8 u16 i16 u32 i32 u64 i64 f32 half::f16 half::bf16);

/// Device, pinned or signal memory. Its owner lets the work that uses it finish before dropping it.
pub struct Buffer {
    device: Device,
    kind: Memory,
    allocation: Allocation,
    bytes: usize,
}

impl Device {
    /// Device memory with unspecified contents, aligned to 256 bytes.
    pub fn allocate(&self, bytes: usize) -> DriverResult<Buffer> {
        self.buffer(Memory::Device, bytes)
    }

    pub fn zeroed(&self, bytes: usize) -> DriverResult<Buffer> {
        let buffer = self.allocate(bytes)?;
        // SAFETY: the range is the buffer, which outlives the wait.
        self.at_once(|stream| unsafe { stream.fill(buffer.ptr(), 0, bytes) })?;
        Ok(buffer)
    }

    /// A copy of `values` in device memory.
    pub fn upload<T: Plain>(&self, values: &[T]) -> DriverResult<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// Zeroed host memory that kernels read and write coherently.
    pub fn pinned(&self, bytes: usize) -> DriverResult<Buffer> {
        self.buffer(Memory::Pinned, bytes)
    }

    /// One zeroed, pinned word for [`Stream::wait_value`] and [`Stream::write_value`].
    pub fn signal(&self) -> DriverResult<Buffer> {
        self.buffer(Memory::Signal, 8)
    }

    /// Pins host memory that kernels and copies will only read.
    ///
    /// # Safety
    ///
    /// The memory outlives the registration.
    pub unsafe fn register(&self, memory: &[u8]) -> DriverResult<Registration> {
        if memory.is_empty() {
            return Ok(Registration { device: self.clone(), allocation: Allocation { device: 0, host: 0 } });
        }
        // SAFETY: the caller's promise.
        let device = unsafe { self.driver.register(memory.as_ptr(), memory.len()) }?;
        Ok(Registration { device: self.clone(), allocation: Allocation { device, host: memory.as_ptr() as usize } })
    }

    fn buffer(&self, kind: Memory, bytes: usize) -> DriverResult<Buffer> {
        // Drivers refuse an empty allocation.
        let allocation = self
            .driver
            .allocate(kind, bytes.max(1))
            .map_err(|error| DriverError::new(format!("allocating {bytes} bytes of {kind:?} memory"), error))?;
        if kind != Memory::Device {
            // SAFETY: the allocation is fresh host memory of this size.
            unsafe { (allocation.host as *mut u8).write_bytes(0, bytes) };
        }
        Ok(Buffer { device: self.clone(), kind, allocation, bytes })
    }

    /// Runs `work` on a stream of its own, which nothing that waits or is captured can hold up.
    fn at_once(&self, work: impl FnOnce(&Stream) -> DriverResult<()>) -> DriverResult<()> {
        let stream = self.stream()?;
        work(&stream)?;
        stream.synchronize()
    }
}

impl Buffer {
    pub fn ptr(&self) -> DevicePtr {
        self.allocation.device
    }

    /// The device's address of byte `offset`.
    pub fn at(&self, offset: usize) -> DevicePtr {
        self.range(offset, 0)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The host's address of pinned or signal memory.
    pub fn host(&self) -> *mut u8 {
        assert_ne!(self.kind, Memory::Device, "device memory has no host address");
        self.allocation.host as *mut u8
    }

    /// The word at byte `offset` of pinned or signal memory.
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(self.range(offset, 4).is_multiple_of(4));
        // SAFETY: the word is aligned and inside the buffer.
        unsafe { AtomicU32::from_ptr(self.host().add(offset).cast()) }
    }

    /// Stores `values` at byte `offset` before returning. It waits for no stream.
    pub fn write<T: Plain>(&self, offset: usize, values: &[T]) -> DriverResult<()> {
        let bytes = size_of_val(values);
        let transfer = Transfer::ToDevice { to: self.range(offset, bytes), from: values.as_ptr().cast() };
        // SAFETY: both ranges hold `bytes` and outlive the wait.
        self.device.at_once(|stream| unsafe { stream.copy(transfer, bytes) })
    }

    /// Loads `values` from byte `offset`. It waits for no stream: synchronize with the writer first.
    pub fn read_into<T: Plain>(&self, offset: usize, values: &mut [T]) -> DriverResult<()> {
        let bytes = size_of_val(values);
        let transfer = Transfer::ToHost { to: values.as_mut_ptr().cast(), from: self.range(offset, bytes) };
        // SAFETY: both ranges hold `bytes` and outlive the wait.
        self.device.at_once(|stream| unsafe { stream.copy(transfer, bytes) })
    }

    /// The whole buffer, as [`Self::read_into`] gives it.
    pub fn read<T: Plain + Default>(&self) -> DriverResult<Vec<T>> {
        let mut values = vec![T::default(); self.bytes / size_of::<T>()];
        self.read_into(0, &mut values)?;
        Ok(values)
    }

    fn range(&self, offset: usize, bytes: usize) -> DevicePtr {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "{bytes} bytes at {offset} of {}", self.bytes);
        self.allocation.device + offset as u64
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is this buffer's own.
        note_release(unsafe { self.device.driver.free(self.kind, self.allocation) });
    }
}

/// Host memory that stays pinned while this lives.
pub struct Registration {
    device: Device,
    allocation: Allocation,
}

impl Registration {
    pub fn ptr(&self) -> DevicePtr {
        self.allocation.device
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.allocation.host != 0 {
            // SAFETY: the range was registered at this address.
            note_release(unsafe { self.device.driver.unregister(self.allocation.host as *const u8) });
        }
    }
}
