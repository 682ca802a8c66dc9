//! Granite's dense parts and its router, in candle.

use std::fs::File;
use std::sync::Mutex;

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::{QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::{RmsNorm, rotary_emb::rope_i};

use crate::experts::RoutedExperts;

const CPU: &Device = &Device::Cpu;

struct Block {
    attention_norm: RmsNorm,
    query: QMatMul,
    key: QMatMul,
    value: QMatMul,
    output: QMatMul,
    cache: KvCache,
    experts_norm: RmsNorm,
    router: QMatMul,
}

struct Settings {
    heads: usize,
    head_width: usize,
    top_k: usize,
    rope_base: f32,
    attention_scale: f64,
    embedding_scale: f64,
    residual_scale: f64,
}

pub struct Granite {
    settings: Settings,
    embeddings: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: QMatMul,
    experts: Mutex<ftgen::Experts>,
}

impl Granite {
    /// candle never reads the experts' tensors, so there is one copy of them.
    pub fn load(content: &Content, file: &File, experts: ftgen::Experts) -> Result<Self> {
        let key = |name: &str| content.metadata.get(&format!("granitemoe.{name}")).context("this is no Granite MoE");
        let count = |name: &str| anyhow::Ok(key(name)?.to_u32()? as usize);
        let real = |name: &str| anyhow::Ok(f64::from(key(name)?.to_f32()?));
        let tensor = |name: &str| content.tensor(&mut &*file, &format!("{name}.weight"), CPU);
        let matrix = |name: &str| QMatMul::from_qtensor(tensor(name)?);
        let epsilon = real("attention.layer_norm_rms_epsilon")?;
        let norm = |name: &str| anyhow::Ok(RmsNorm::new(tensor(name)?.dequantize(CPU)?, epsilon));
        let block = |number: usize| {
            anyhow::Ok(Block {
                attention_norm: norm(&format!("blk.{number}.attn_norm"))?,
                query: matrix(&format!("blk.{number}.attn_q"))?,
                key: matrix(&format!("blk.{number}.attn_k"))?,
                value: matrix(&format!("blk.{number}.attn_v"))?,
                output: matrix(&format!("blk.{number}.attn_output"))?,
                cache: KvCache::new(2, 256),
                experts_norm: norm(&format!("blk.{number}.ffn_norm"))?,
                router: matrix(&format!("blk.{number}.ffn_gate_inp"))?,
            })
        };
        let settings = Settings {
            heads: count("attention.head_count")?,
            head_width: count("rope.dimension_count")?,
            top_k: count("expert_used_count")?,
            rope_base: real("rope.freq_base")? as f32,
            attention_scale: real("attention.scale")?,
            embedding_scale: real("embedding_scale")?,
            residual_scale: real("residual_scale")?,
        };
        let embeddings: QTensor = tensor("token_embd")?;
        Ok(Self {
            settings,
            embeddings: embeddings.dequantize(CPU)?,
            blocks: (0..count("block_count")?).map(block).collect::<Result<_>>()?,
            norm: norm("output_norm")?,
            head: QMatMul::from_qtensor(embeddings)?,
            experts: Mutex::new(experts),
        })
    }

    /// Reads more of the text, and returns its likeliest next token.
    pub fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        let settings = &self.settings;
        let mut x = (self.embeddings.embedding(&Tensor::new(tokens, CPU)?)? * settings.embedding_scale)?;
        for (layer, block) in self.blocks.iter_mut().enumerate() {
            x = (block.attend(&x, settings)? * settings.residual_scale + x)?;
            let input = block.experts_norm.forward(&x)?;
            let (scores, ids) = block.router.forward(&input)?.sort_last_dim(false)?;
            let weights = softmax_last_dim(&scores.narrow(1, 0, settings.top_k)?.contiguous()?)?;
            let ids = ids.narrow(1, 0, settings.top_k)?.to_dtype(DType::I32)?;
            let y = input.apply_op3_no_bwd(&ids, &weights, &RoutedExperts { experts: &self.experts, layer })?;
            x = (y * settings.residual_scale + x)?;
        }
        let last = self.norm.forward(&x.narrow(0, tokens.len() - 1, 1)?)?;
        Ok(self.head.forward(&last)?.squeeze(0)?.argmax(0)?.to_scalar()?)
    }
}

impl Block {
    fn attend(&mut self, x: &Tensor, settings: &Settings) -> candle_core::Result<Tensor> {
        let (x, tokens, past) = (self.attention_norm.forward(x)?, x.dim(0)?, self.cache.current_seq_len());
        let width = settings.head_width;
        let rates = (0..width).step_by(2).map(|pair| settings.rope_base.powf(-(pair as f32) / width as f32));
        let positions = Tensor::arange(past as f32, (past + tokens) as f32, CPU)?.unsqueeze(1)?;
        let angles = positions.broadcast_mul(&Tensor::from_iter(rates, CPU)?)?;
        let by_head = |matrix: &QMatMul| matrix.forward(&x)?.reshape((1, tokens, (), width))?.transpose(1, 2);
        let rotated = |matrix: &QMatMul| rope_i(&by_head(matrix)?.contiguous()?, &angles.cos()?, &angles.sin()?);
        let (keys, values) = self.cache.append(&rotated(&self.key)?, &by_head(&self.value)?.contiguous()?)?;

        // The queries that share a head of keys go side by side.
        let queries = rotated(&self.query)?.reshape((1, keys.dim(1)?, (), width))?;
        let scores = (queries.matmul(&keys.t()?)? * settings.attention_scale)?;
        let seen = Tensor::tril2(past + tokens, DType::F32, CPU)?.narrow(0, past, tokens)?.log()?;
        let shares = softmax_last_dim(&scores.reshape((settings.heads, tokens, ()))?.broadcast_add(&seen)?)?;
        let mixed = shares.reshape(scores.shape())?.matmul(&values)?.reshape((settings.heads, tokens, width))?;
        self.output.forward(&mixed.transpose(0, 1)?.reshape((tokens, ()))?)
    }
}
