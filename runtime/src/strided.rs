//! A step as engines have it: any element type, rows of routes that lie apart, and `y` in the place of `x`.

use std::borrow::Cow;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::gpu::driver::{Stream, Transfer};
use crate::step::{floats, ids};
use crate::{DeviceArray, DeviceStep, Dtype, Error, HostStep, Result, Threads};

/// A batch by its addresses, in host memory for [`Experts::run`](crate::Experts::run) and in GPU memory for
/// [`Experts::start`](crate::Experts::start). Make one with [`Step::new`], then set what differs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step<'a> {
    /// Rows of each array.
    pub tokens: usize,
    /// Routes per token.
    pub top_k: usize,
    /// `[tokens, hidden]` floats. On a GPU, aligned to 16 bytes.
    pub x: DeviceArray,
    /// `[tokens, top_k]` integers. -1 skips a route, and an id may repeat.
    pub ids: DeviceArray,
    /// `[tokens, top_k]` floats.
    pub weights: DeviceArray,
    /// `[tokens, hidden]` floats: the output. It may be `x` itself. In host memory it may overlap the inputs in any way.
    pub y: DeviceArray,
    /// Elements from one token's ids to the next one's; at least `top_k`.
    pub ids_stride: usize,
    /// The same for the weights.
    pub weights_stride: usize,
    /// Who computes it on the `cpu` backend, or the CPU's share of it if it is a prompt on `hybrid`.
    pub threads: Threads<'a>,
}

impl From<DeviceStep> for Step<'_> {
    fn from(DeviceStep { tokens, top_k, x, ids, weights, y }: DeviceStep) -> Self {
        Self::new(tokens, top_k, x, ids, weights, y)
    }
}

impl Step<'_> {
    /// A step of contiguous arrays, on the instance's threads.
    pub fn new(
        tokens: usize,
        top_k: usize,
        x: DeviceArray,
        ids: DeviceArray,
        weights: DeviceArray,
        y: DeviceArray,
    ) -> Self {
        Self {
            tokens,
            top_k,
            x,
            ids,
            weights,
            y,
            ids_stride: top_k,
            weights_stride: top_k,
            threads: Threads::default(),
        }
    }

    /// The arrays, without their strides.
    pub(crate) fn arrays(&self) -> DeviceStep {
        let Self { tokens, top_k, x, ids, weights, y, .. } = *self;
        DeviceStep { tokens, top_k, x, ids, weights, y }
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.tokens <= 1 || self.top_k == 0 || (self.ids_stride == self.top_k && self.weights_stride == self.top_k)
    }

    /// The step of a range of these tokens.
    pub(crate) fn chunk(&self, tokens: Range<usize>, hidden: usize) -> Self {
        let (ids, weights) =
            (self.ids.skip(tokens.start * self.ids_stride), self.weights.skip(tokens.start * self.weights_stride));
        let (x, y) = (self.x.skip(tokens.start * hidden), self.y.skip(tokens.start * hidden));
        Self { tokens: tokens.len(), x, ids, weights, y, ..*self }
    }

    /// The addresses that x, ids, weights and y span, after a check of all that needs no reading of them.
    fn extents(&self, hidden: usize, alignment: usize) -> Result<[Range<u64>; 4]> {
        self.arrays().check_aligned(alignment)?;
        let extent = |name: &str, array: DeviceArray, width: usize, stride: usize| {
            if self.tokens == 0 || width == 0 {
                return Ok(0..0);
            }
            if self.tokens > 1 && stride < width {
                return Err(Error::Input(format!("the stride of {name} is {stride}, and a token has {width}")));
            }
            let elements = (self.tokens - 1).checked_mul(stride).and_then(|before| before.checked_add(width));
            let bytes = elements.and_then(|count| isize::try_from(count.checked_mul(array.dtype.bytes())?).ok());
            let end = bytes.and_then(|bytes| array.address.checked_add(bytes as u64));
            Ok(array.address..end.ok_or_else(|| Error::Input(format!("{name} is larger than any memory")))?)
        };
        Ok([
            extent("x", self.x, hidden, hidden)?,
            extent("ids", self.ids, self.top_k, self.ids_stride)?,
            extent("weights", self.weights, self.top_k, self.weights_stride)?,
            extent("y", self.y, hidden, hidden)?,
        ])
    }

    /// GPU kernels read a token's `x` before they write its `y`, but other tokens' inputs at any time.
    pub(crate) fn check_for_gpu(&self, hidden: usize) -> Result<()> {
        let [x, ids, weights, y] = self.extents(hidden, 16)?;
        if (overlap(&x, &y) && x != y) || overlap(&ids, &y) || overlap(&weights, &y) {
            return Err(Error::Input("on a GPU, y must be x itself or lie apart from every input".into()));
        }
        Ok(())
    }

    /// Waits for the stream, and returns `x` and the ids, without their stride.
    ///
    /// # Safety
    ///
    /// The arrays are in the memory of the stream's GPU, and have the step's shapes.
    pub(crate) unsafe fn inputs_from_gpu(
        &self,
        hidden: usize,
        experts: usize,
        stream: &Stream,
    ) -> Result<(Vec<f32>, Vec<i32>)> {
        if stream.is_capturing()? {
            return Err(Error::Input("a trace cannot be recorded from a graph; run the engine without graphs".into()));
        }
        let [x, id_extent, ..] = self.extents(hidden, 16)?;
        if id_extent.is_empty() {
            return Ok(Default::default());
        }
        let read = |extent: Range<u64>| {
            let mut bytes = vec![0; (extent.end - extent.start) as usize];
            // SAFETY: both ranges have this length, and outlive the wait.
            let copied =
                unsafe { stream.copy(Transfer::ToHost { to: bytes.as_mut_ptr(), from: extent.start }, bytes.len()) };
            copied.and(stream.synchronize()).map(|()| bytes)
        };
        let [row, stride] = [self.top_k, self.ids_stride].map(|count| count.saturating_mul(self.ids.dtype.bytes()));
        let rows: Vec<_> = read(id_extent)?.chunks(stride.max(row)).flat_map(|token| &token[..row]).copied().collect();
        Ok((
            floats(&read(x)?, self.x.dtype).into_owned(),
            ids(&rows, self.ids.dtype, self.top_k, experts)?.into_owned(),
        ))
    }

    /// Calls `forward` with contiguous f32 arrays, which are the step's own where they can be.
    ///
    /// # Safety
    ///
    /// The arrays are in host memory and have the step's shapes, and nothing else uses `y` or writes the others.
    pub(crate) unsafe fn on_host(
        &self,
        hidden: usize,
        experts: usize,
        forward: impl FnOnce(&HostStep, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let [x, ids_extent, weights, y] = self.extents(hidden, 1)?;
        let read = |extent: Range<u64>, dtype: Dtype, width: usize, stride: usize| -> Cow<[u8]> {
            let (row_bytes, stride_bytes) = (width * dtype.bytes(), stride.wrapping_mul(dtype.bytes()));
            // SAFETY: the callers below stay within the array's rows, and no slice of `y` exists yet.
            let at =
                |offset, bytes| unsafe { std::slice::from_raw_parts((extent.start as *const u8).add(offset), bytes) };
            if extent.is_empty() {
                Cow::Owned(Vec::new())
            } else if (self.tokens == 1 || stride == width) && !overlap(&extent, &y) {
                Cow::Borrowed(at(0, self.tokens * row_bytes))
            } else {
                (0..self.tokens).map(|token| at(token * stride_bytes, row_bytes)).collect::<Vec<_>>().concat().into()
            }
        };
        let x = read(x, self.x.dtype, hidden, hidden);
        let id_bytes = read(ids_extent, self.ids.dtype, self.top_k, self.ids_stride);
        let weights = read(weights, self.weights.dtype, self.top_k, self.weights_stride);
        let (x, weights) = (floats(&x, self.x.dtype), floats(&weights, self.weights.dtype));
        let step = HostStep { x: &x, ids: &ids(&id_bytes, self.ids.dtype, self.top_k, experts)?, weights: &weights };
        if y.is_empty() {
            return forward(&step, &mut []);
        }

        // SAFETY: `y` has this extent and is ours alone; every input that overlaps it has been copied.
        let y = unsafe { std::slice::from_raw_parts_mut(y.start as *mut u8, (y.end - y.start) as usize) };
        if self.y.dtype == Dtype::F32 {
            return forward(&step, bytemuck::cast_slice_mut(y));
        }
        let mut wide = vec![0.0; x.len()];
        forward(&step, &mut wide)?;
        match self.y.dtype {
            Dtype::F16 => bytemuck::cast_slice_mut::<_, f16>(y).convert_from_f32_slice(&wide),
            _ => bytemuck::cast_slice_mut::<_, bf16>(y).convert_from_f32_slice(&wide),
        }
        Ok(())
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
