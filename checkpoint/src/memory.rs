//! A model made of tensors that an engine has already loaded.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use crate::error::{error, require};
use crate::family::Arrangement;
use crate::file::Data;
use crate::intake::Intake;
use crate::model::MAX_LAYERS;
use crate::options::Parameters;
use crate::plan::{Expectation, Outline};
use crate::quantization::Quantization;
use crate::router::Routers;
use crate::tensor::{Kind, Tensor};
use crate::{Model, ModelOptions, Result};

pub(crate) const NO_EXPERT_TENSOR: &str = "no tensor is named like an expert's, as layers.0.experts.down_proj is";

type Release = dyn Fn(&[u8]) + Send + Sync;

/// A tensor in the caller's memory, laid out as a checkpoint would store it.
#[derive(Clone)]
pub struct MemoryTensor {
    pub(crate) name: String,
    kind: Kind,
    shape: Vec<usize>,
    bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
    release: Option<Arc<Release>>,
}

impl MemoryTensor {
    /// - `name` is in any checkpoint's spelling, such as `layers.0.experts.gate_up_proj` (gate rows first),
    ///   `layers.0.experts.3.up_proj.weight_scale` or `blk.0.ffn_down_exps.weight`.
    /// - `kind` is a safetensors type (`BF16`, `F8_E4M3`, `U8`) or a ggml type (`q4_k`), in either case.
    /// - `shape` has its outermost dimension first.
    /// - `bytes` are read when experts are loaded, and dropped with the model.
    pub fn new(name: &str, kind: &str, shape: &[usize], bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), kind: Kind::named(kind), shape: shape.into(), bytes: Arc::new(bytes), release: None }
    }

    /// Has `release` called with each expert's share of the bytes as soon as loading has packed it, so that the caller
    /// can give its pages back. The model can then be loaded only once.
    pub fn released_by(self, release: impl Fn(&[u8]) + Send + Sync + 'static) -> Self {
        Self { release: Some(Arc::new(release)), ..self }
    }

    pub(crate) fn checked(self) -> Result<Tensor> {
        let (name, kind, shape, bytes) =
            (self.name.clone(), self.kind.clone(), self.shape.clone(), self.len() as usize);
        let fits = matches!(kind, Kind::Other(_)) || kind.bytes(&shape) == Some(bytes);
        require!(fits, Malformed, "the tensor {name:?} has {bytes} bytes, which is not {shape:?} of {kind}");
        Ok(Tensor { name, kind, shape, file: Arc::new(self), offset: 0, bytes })
    }
}

impl Data for MemoryTensor {
    fn name(&self) -> Cow<'_, str> {
        self.name.as_str().into()
    }

    fn len(&self) -> u64 {
        (*self.bytes).as_ref().len() as u64
    }

    fn read(&self, offset: u64, len: usize) -> Result<Cow<'_, [u8]>> {
        Ok((*self.bytes).as_ref()[offset as usize..][..len].into())
    }

    fn is_released_by_packing(&self) -> bool {
        self.release.is_some()
    }

    fn release(&self, range: Range<usize>) {
        if let Some(release) = &self.release {
            release(&(*self.bytes).as_ref()[range]);
        }
    }
}

impl Model {
    /// A model of geometry (hidden, intermediate, experts, top-k) whose layers are those that the tensors' names
    /// mention. The options must name the activation.
    pub fn from_tensors(geometry: [usize; 4], tensors: Vec<MemoryTensor>, options: &ModelOptions) -> Result<Self> {
        let [hidden, intermediate, experts, top_k] = geometry;
        let outline = Outline {
            hidden,
            intermediate: Some(intermediate),
            experts: Some(experts),
            top_k,
            activation: options.choose_activation(
                Err(error!(BadOptions, "tensors in memory need an activation")),
                &Parameters::default(),
            )?,
            weight_on_input: options.weight_on_input,
            expectation: Expectation::Dense,
        };
        let mut intake = Intake::of([outline; MAX_LAYERS], Arrangement::default());
        let mut routers = Routers::default();
        for tensor in tensors {
            intake.push(tensor.checked()?)?.inspect(|other| routers.note(other));
        }
        require!(!intake.is_empty(), NotFound, "{NO_EXPERT_TENSOR}");
        Self::from_plans("memory", intake.settle(|_| Arc::new(Quantization::implied()))?, Vec::new())?
            .routed_by(routers)
            .with_adapter(options)
    }
}
