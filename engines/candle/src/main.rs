//! Continues a text with Granite, on the CPU: candle runs the dense parts, and ftgen the experts.
//!
//! `cargo run --release -- granite.gguf "The capital of France is" 16`

mod experts;
mod granite;

use std::fs::File;
use std::io::BufReader;

use anyhow::{Error, Result, bail, ensure};
use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::{byte_level::ByteLevel, digits::Digits, sequence::Sequence};

fn main() -> Result<()> {
    let [_, path, prompt, count] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give a GGUF file of Granite, a text, and the number of tokens to add");
    };
    let mut options = ftgen::Options::default();
    options.backend = ftgen::Backend::Cpu;
    let experts = ftgen::load(&ftgen::Model::open(path)?, &options)?;
    let file = File::open(path)?;
    let content = Content::read(&mut BufReader::new(&file))?;
    let mut model = granite::Granite::load(&content, &file, experts)?;

    // candle does not know how Granite splits a text into words.
    let mut tokenizer = Tokenizer::from_gguf(&content)?;
    let splitters = vec![Digits::new(true).into(), ByteLevel::new(false, true, true).into()];
    tokenizer.with_pre_tokenizer(Some(Sequence::new(splitters)));
    let mut text = tokenizer.encode(prompt.as_str(), false).map_err(Error::msg)?.get_ids().to_vec();
    ensure!(!text.is_empty(), "the text is empty");

    let mut read = 0;
    for _ in 0..count.parse()? {
        let next = model.next(&text[read..])?;
        read = text.len();
        text.push(next);
    }
    println!("{}", tokenizer.decode(&text, true).map_err(Error::msg)?);
    Ok(())
}
