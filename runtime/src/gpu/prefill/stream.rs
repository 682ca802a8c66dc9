//! Prefill for experts that live in host memory.
//!
//! The routed experts run in waves. One wave's records cross the link, into one half of a staging buffer, while the
//! card computes the wave before from the other half. Records in the decode cache are read where they are, and the
//! cache is never written. Waves follow from the routes alone, so what is cached does not change the result.

use std::ops::Range;
use std::time::Instant;

use super::ahead::{Lookahead, NextLayer};
use super::split::{CpuShare, Rates};
use super::{PrefillKernels, Wave, Workspace};
use crate::gpu::driver::{Buffer, Device, DevicePtr, Event, Stream, Transfer};
use crate::gpu::host::Host;
use crate::step::{self, ExpertWork, bad_id};
use crate::store::Records;
use crate::{DeviceArray, DeviceStep, Dtype, Error, HostStep, Result};

/// Computes a batch's tokens on the CPU, from the layer's records.
pub type CpuLayer<'a> = &'a mut dyn FnMut(&HostStep, &mut [f32]) -> Result<()>;

/// A layer as the streamer sees it.
#[derive(Clone, Copy)]
pub struct StreamedLayer<'a> {
    pub kernels: &'a PrefillKernels,
    /// Copies overlap compute only where these are pinned.
    pub records: &'a Records,
    /// For each owned expert, its record's address on the card, or 0.
    pub resident: &'a [DevicePtr],
    /// Where the records come from if they are on disk, and the layer's index there.
    pub disk: Option<(&'a Host, usize)>,
}

/// What became of the routed experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Streamed {
    pub resident: usize,
    pub fetched: usize,
    pub on_cpu: usize,
}

/// A buffer that is replaced when it is too small.
#[derive(Default)]
struct Growing(Option<Buffer>);

impl Growing {
    /// Pinned memory. Nothing may be using the earlier contents.
    fn reserve(&mut self, device: &Device, bytes: usize) -> Result<&Buffer> {
        let kept = self.0.take().filter(|buffer| buffer.bytes() >= bytes);
        Ok(self.0.insert(kept.map_or_else(|| device.pinned(bytes.next_power_of_two()), Ok)?))
    }
}

/// One half of the staging buffer.
struct Half {
    records: Buffer,
    filled: Event,
    consumed: Event,
}

pub struct Streamer {
    device: Device,
    copies: Stream,
    halves: [Half; 2],
    ahead: Lookahead,
    /// Timed marks from a span's start to the end of its copies, which queue behind any that were sent ahead.
    link_marks: [Event; 2],
    /// The end of the last span, after which the pinned buffers are free.
    finished: Event,
    routes: Growing,
    x: Growing,
    gathered_x: Vec<f32>,
    host_sums: Growing,
    tables: Growing,
    rates: Rates,
}

impl Streamer {
    /// Enough for a half to outlast its wave's fixed costs many times over.
    pub const STAGING_BYTES: usize = 256 << 20;

    /// The staging buffer must hold two records.
    pub fn new(device: &Device, staging_bytes: usize) -> Result<Self> {
        let half = || {
            let records = device.allocate(staging_bytes / 2)?;
            Ok::<_, Error>(Half { records, filled: device.event()?, consumed: device.event()? })
        };
        Ok(Self {
            device: device.clone(),
            copies: device.stream()?,
            halves: [half()?, half()?],
            ahead: Lookahead::new(device, staging_bytes / 4)?,
            link_marks: [device.timed_event()?, device.timed_event()?],
            finished: device.event()?,
            routes: Growing::default(),
            x: Growing::default(),
            gathered_x: Vec::new(),
            host_sums: Growing::default(),
            tables: Growing::default(),
            rates: Rates::default(),
        })
    }

    /// Names the layer after the one that is about to run, so that its first misses can follow that one's.
    pub fn expect(&mut self, next: Option<NextLayer>) {
        self.ahead.next = next;
    }

    /// Runs the layer. It waits for the stream to deliver the routes, so it cannot be captured, and returns once the
    /// card's work is enqueued and the CPU's done. Given `cpu`, it leaves that the experts that it finishes sooner.
    ///
    /// # Safety
    ///
    /// As for [`PrefillKernels::enqueue`]; the records, on the host and on the card, stay as they are for as long.
    pub unsafe fn run(
        &mut self,
        stream: &Stream,
        layer: StreamedLayer,
        step: &DeviceStep,
        workspace: Workspace,
        mut cpu: Option<CpuLayer>,
    ) -> Result<Streamed> {
        step.check()?;
        let (hidden, record_bytes) = (layer.records.spec.hidden, layer.records.layout.bytes);
        if stream.is_capturing()? {
            return Err(Error::Input(
                "a streamed prefill reads its routes on the host, so it cannot be captured".into(),
            ));
        }
        if self.halves[0].records.bytes() < record_bytes {
            return Err(Error::Memory(format!("the staging buffer cannot hold two experts of {record_bytes} bytes")));
        }
        // A span's sums stay in the workspace from wave to wave. They may take half of it.
        let span_tokens = (workspace.bytes / 2 / (4 * hidden + 4)).max(1);
        let (mut streamed, resident) = (Streamed::default(), self.ahead.addresses(layer.records, layer.resident));
        let layer = StreamedLayer { resident: &resident, ..layer };
        for first in (0..step.tokens).step_by(span_tokens) {
            let span = step.chunk(first..step.tokens.min(first + span_tokens), hidden);
            let cpu = cpu.as_mut().map(|cpu| &mut **cpu as CpuLayer);
            // SAFETY: the caller's promise.
            let outcome = unsafe { self.run_span(stream, layer, (first, &span), workspace, cpu, &mut streamed) };
            // Even after an error, copies may be under way.
            stream.record(&self.finished)?;
            outcome?;
        }
        Ok(streamed)
    }

    unsafe fn run_span(
        &mut self,
        stream: &Stream,
        layer: StreamedLayer,
        (first_token, step): (usize, &DeviceStep),
        workspace: Workspace,
        cpu: Option<CpuLayer>,
        streamed: &mut Streamed,
    ) -> Result<()> {
        let StreamedLayer { records, resident, .. } = layer;
        self.finished.synchronize()?;
        // SAFETY: the caller's promise.
        let (ids, weights) = unsafe { self.read_routes(stream, step, first_token, records.spec.experts) }?;
        let mut rows = vec![0; records.owned.len()];
        let owned = |&id: &i32| Some(id as usize).filter(|id| records.owned.contains(id));
        ids.iter().filter_map(owned).for_each(|id| rows[id - records.owned.start] += 1);

        let routes_widely = 4 * rows.iter().filter(|&&rows| rows > 0).count() >= 3 * rows.len();
        if let Some(bytes) = self.rates.timed_bytes.take() {
            self.rates.saw_link(bytes, self.link_marks[1].since(&self.link_marks[0])?);
        }
        let misses = rows.iter().zip(resident).map(|(&rows, &address)| if address == 0 { rows } else { 0 });
        let for_cpu = if cpu.is_some() { self.rates.choose(misses.collect()) } else { Vec::new() };
        let share = CpuShare::new(&for_cpu, records.owned.start, &ids, &weights, step.top_k);
        for_cpu.iter().for_each(|&expert| rows[expert] = 0);
        let routed: Vec<_> = (0..rows.len()).filter(|&expert| rows[expert] > 0).collect();
        let fetched = routed.iter().filter(|&&expert| resident[expert] == 0).count();
        streamed.resident += routed.len() - fetched;
        streamed.fetched += fetched;
        streamed.on_cpu += for_cpu.len();

        let waves: Vec<_> = routed.chunks(self.halves[0].records.bytes() / records.layout.bytes).collect();
        let span = Span::new(layer, step, workspace)?;
        // SAFETY: the caller's promise covers the step, the records and the workspace. The streamer's own buffers
        // change only after `finished`.
        unsafe {
            self.upload_tables(stream, &span, &waves, &share)?;
            let x_bytes = step.tokens * records.spec.hidden * step.x.dtype.bytes();
            let x = self.x.reserve(&self.device, if for_cpu.is_empty() { 1 } else { x_bytes })?.host();
            if !for_cpu.is_empty() {
                stream.copy(Transfer::ToHost { to: x, from: step.x.address }, x_bytes)?;
                stream.record(&self.finished)?;
            }
            let ends_in_y = for_cpu.is_empty() && !waves.is_empty();
            self.enqueue_waves(stream, &span, &waves, ends_in_y)?;
            if routes_widely {
                self.ahead.send(&self.copies, records)?;
            }
            self.rates.timed_bytes = (fetched > 0).then_some(fetched * records.layout.bytes);
            if ends_in_y {
                return Ok(());
            }
            let mut last = Wave { carried: if waves.is_empty() { 0 } else { span.sums }, ..Wave::default() };
            if let Some(cpu) = cpu.filter(|_| !for_cpu.is_empty()) {
                let (start, values) = (Instant::now(), share.tokens() * records.spec.hidden);
                let sums = self.host_sums.reserve(&self.device, 4 * values)?;
                self.finished.synchronize()?;
                let x = share.gather(std::slice::from_raw_parts(x, x_bytes), step.x.dtype, &mut self.gathered_x);
                cpu(&share.step(&x), std::slice::from_raw_parts_mut(sums.host().cast(), values))?;
                self.rates.saw_cpu(records.layout.bytes, start.elapsed());
                (last.host_sums, last.host_rows) = (sums.ptr(), span.host_rows);
            }
            span.enqueue(stream, DeviceStep { top_k: 0, ..*step }, 0..0, last)
        }
    }

    /// Waits for the ids and weights, and checks the ids.
    unsafe fn read_routes(
        &mut self,
        stream: &Stream,
        step: &DeviceStep,
        first_token: usize,
        experts: usize,
    ) -> Result<(Vec<i32>, Vec<f32>)> {
        let [id_bytes, weight_bytes] =
            [step.ids, step.weights].map(|array| step.tokens * step.top_k * array.dtype.bytes());
        let host = self.routes.reserve(&self.device, id_bytes + weight_bytes)?.host();
        // SAFETY: the arrays have these sizes, and the buffer is not read before the wait.
        let (ids, weights) = unsafe {
            stream.copy(Transfer::ToHost { to: host, from: step.ids.address }, id_bytes)?;
            stream.copy(Transfer::ToHost { to: host.add(id_bytes), from: step.weights.address }, weight_bytes)?;
            stream.synchronize()?;
            std::slice::from_raw_parts(host, id_bytes + weight_bytes).split_at(id_bytes)
        };
        let ids = step::ids(ids, step.ids.dtype, step.top_k, experts)?;
        match ids.iter().position(|id| !(-1..experts as i32).contains(id)) {
            Some(route) => Err(bad_id(ids[route].into(), first_token * step.top_k + route, step.top_k, experts)),
            None => Ok((ids.into_owned(), step::floats(weights, step.weights.dtype).into_owned())),
        }
    }

    /// Tells the card where each expert's record will be, and each token's sum from the CPU.
    unsafe fn upload_tables(
        &mut self,
        stream: &Stream,
        span: &Span,
        waves: &[&[usize]],
        share: &CpuShare,
    ) -> Result<()> {
        let StreamedLayer { records, resident, .. } = span.layer;
        let mut addresses = vec![0; resident.len()];
        for (wave, half) in waves.iter().zip(self.halves.iter().cycle()) {
            for (place, &expert) in wave.iter().enumerate() {
                let staged = half.records.at(place * records.layout.bytes);
                addresses[expert] = if resident[expert] == 0 { staged } else { resident[expert] };
            }
        }
        let bytes = size_of_val(&addresses[..]) + size_of_val(&share.rows[..]);
        let host = self.tables.reserve(&self.device, bytes)?.host();
        // SAFETY: the buffer is aligned and holds both tables, as the workspace does.
        unsafe {
            host.cast::<u64>().copy_from(addresses.as_ptr(), addresses.len());
            host.add(8 * addresses.len()).cast::<i32>().copy_from(share.rows.as_ptr(), share.rows.len());
            Ok(stream.copy(Transfer::ToDevice { to: span.addresses, from: host }, bytes)?)
        }
    }

    /// Copies a wave's misses to their places in `to`, which has room for the wave.
    unsafe fn send_wave(&self, span: &Span, wave: &[usize], to: &Buffer) -> Result<()> {
        let (StreamedLayer { records, resident, disk, .. }, each) = (span.layer, span.layer.records.layout.bytes);
        let copy = |expert: usize, from: &[u8]| {
            let to = to.at(wave.partition_point(|&other| other < expert) * each);
            // SAFETY: the caller vouches for the room. Records stay, and those from disk are waited for below.
            unsafe { self.copies.copy(Transfer::ToDevice { to, from: from.as_ptr() }, from.len()) }
        };
        let misses: Vec<_> = wave.iter().copied().filter(|&expert| resident[expert] == 0).collect();
        let Some((host, layer)) = disk else {
            // Neighbouring misses make one copy, which the link carries faster than several.
            let mut runs = misses.chunk_by(|a, b| a + 1 == *b);
            return Ok(runs.try_for_each(|run| copy(run[0], &records.bytes()[run[0] * each..][..run.len() * each]))?);
        };
        host.read(layer, &misses, span.step.tokens, |arrived| {
            let copied = arrived.iter().try_for_each(|&(expert, record)| copy(expert, record));
            Ok(self.copies.synchronize().and(copied)?)
        })
    }

    unsafe fn enqueue_waves(&self, stream: &Stream, span: &Span, waves: &[&[usize]], ends_in_y: bool) -> Result<()> {
        let sums = DeviceArray { address: span.sums, dtype: Dtype::F32 };
        stream.record(&self.link_marks[0])?;
        for (number, (&wave, half)) in waves.iter().zip(self.halves.iter().cycle()).enumerate() {
            let last = number + 1 == waves.len();
            self.copies.wait(&half.consumed)?;
            // SAFETY: the half has room for a wave, and its last reader has ended.
            unsafe { self.send_wave(span, wave, &half.records) }?;
            if last {
                self.copies.record(&self.link_marks[1])?;
            }
            self.copies.record(&half.filled)?;
            stream.wait(&half.filled)?;
            let step = DeviceStep { y: if last && ends_in_y { span.step.y } else { sums }, ..*span.step };
            let (addresses, carried) = (span.addresses + 8 * wave[0] as u64, if number == 0 { 0 } else { span.sums });
            let experts = wave[0]..wave[wave.len() - 1] + 1;
            // SAFETY: the caller's promise.
            unsafe { span.enqueue(stream, step, experts, Wave { addresses, carried, ..Wave::default() }) }?;
            stream.record(&half.consumed)?;
        }
        Ok(())
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        // A card that fails here has stopped using the buffers too.
        let _ = (self.copies.synchronize(), self.finished.synchronize());
    }
}

/// The tokens for which experts cross the link once, and their part of the workspace.
struct Span<'a> {
    layer: StreamedLayer<'a>,
    step: &'a DeviceStep,
    sums: DevicePtr,
    addresses: DevicePtr,
    host_rows: DevicePtr,
    rest: Workspace,
}

impl<'a> Span<'a> {
    fn new(layer: StreamedLayer<'a>, step: &'a DeviceStep, workspace: Workspace) -> Result<Self> {
        let addresses = 4 * step.tokens * layer.records.spec.hidden;
        let host_rows = addresses + 8 * layer.resident.len();
        let taken = (host_rows + 4 * step.tokens).next_multiple_of(super::ALIGNMENT);
        let too_small = || Error::Memory(format!("the prefill workspace of {} bytes holds no token", workspace.bytes));
        let at = |offset: usize| workspace.address + offset as u64;
        let rest = Workspace { address: at(taken), bytes: workspace.bytes.checked_sub(taken).ok_or_else(too_small)? };
        Ok(Self { layer, step, sums: at(0), addresses: at(addresses), host_rows: at(host_rows), rest })
    }

    /// `experts` counts from the first owned one.
    unsafe fn enqueue(&self, stream: &Stream, step: DeviceStep, experts: Range<usize>, wave: Wave) -> Result<()> {
        let Records { owned, spec, .. } = self.layer.records;
        let present = owned.start + experts.start..owned.start + experts.end;
        // The ids have been checked, so no kernel writes the fault word.
        let work = ExpertWork { step, records: 0, present, id_limit: spec.experts, fault: 0, per_route: false };
        // SAFETY: the caller's promise.
        unsafe { self.layer.kernels.enqueue_wave(stream, &work, self.rest, wave) }
    }
}
