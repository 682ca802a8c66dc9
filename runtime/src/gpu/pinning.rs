//! Makes host records reachable by the GPU, and checks that they arrive: some drivers report a copy that moved nothing.

use std::sync::Arc;

use crate::gpu::driver::{Buffer, Device, DevicePtr, Registration, Transfer};
use crate::gpu::step::StepKernels;
use crate::gpu::step::abi::FetchArguments;
use crate::store::Records;
use crate::{Error, Result};

/// Records are made of whole pages.
const SAMPLE_BYTES: usize = 4096;

/// Records that stay pinned for as long as this lives.
pub struct Pinned {
    registration: Registration,
    pub records: Arc<Records>,
}

impl Pinned {
    pub fn new(kernels: &StepKernels, records: &Arc<Records>) -> Result<Self> {
        // SAFETY: the registration is dropped before the records.
        let registration = unsafe { kernels.device.register(records.bytes()) }?;
        let pinned = Self { registration, records: records.clone() };
        pinned.prove(kernels)?;
        Ok(pinned)
    }

    /// Checks that this card reads the records.
    pub fn prove(&self, kernels: &StepKernels) -> Result<()> {
        let last = self.records.owned.len().checked_sub(1);
        last.map_or(Ok(()), |last| self.read_back(kernels, last * self.records.layout.bytes))
    }

    pub fn address(&self) -> DevicePtr {
        self.registration.ptr()
    }

    /// Moves a page by a copy and by the fetch kernel, over its complement.
    fn read_back(&self, kernels: &StepKernels, offset: usize) -> Result<()> {
        let (device, page) = (&kernels.device, &self.records.bytes()[offset..][..SAMPLE_BYTES]);
        let complement: Vec<_> = page.iter().chain(page).map(|byte| !byte).collect();
        let (arrived, list, stream) = (device.upload(&complement)?, device.upload(&[1u32, 0, 0, 1])?, device.stream()?);
        let (host, record_words) = (self.address() + offset as u64, SAMPLE_BYTES as u32 / 16);
        let fetch =
            FetchArguments { fetches: list.ptr(), host, cache: arrived.ptr(), balance: 0, record_words, staged: 0 };
        // SAFETY: both moves are of one page, between memory that outlives the wait.
        unsafe {
            kernels.fetch(&stream, &fetch)?;
            stream.copy(Transfer::ToDevice { to: arrived.ptr(), from: page.as_ptr() }, SAMPLE_BYTES)?;
        }
        stream.synchronize()?;
        compare(&arrived.read()?, &page.repeat(2))
    }
}

/// A copy of the records in device memory.
pub fn upload(device: &Device, records: &Records) -> Result<Buffer> {
    let buffer = device.allocate(records.bytes().len()).map_err(|error| {
        Error::Memory(format!("the experts do not all fit on the GPU; use the hybrid or offload backend ({error})"))
    })?;
    buffer.write(0, records.bytes())?;
    let mut arrived = vec![0; SAMPLE_BYTES.min(buffer.bytes())];
    buffer.read_into(0, &mut arrived)?;
    compare(&arrived, &records.bytes()[..arrived.len()]).map(|()| buffer)
}

fn compare(arrived: &[u8], sent: &[u8]) -> Result<()> {
    if arrived == sent { Ok(()) } else { Err(Error::Device("the GPU read other bytes than host memory holds".into())) }
}
