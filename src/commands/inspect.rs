//! `ftgen inspect`: what a model's headers say of its experts.

use ftgen_checkpoint::{Layer, Model, Provenance, describe_numbers};
use ftgen_core::Size;
use ftgen_formats::{Activation, Encoding, Factor, MatrixSpec, RecordLayout, Role};
use serde::Serialize;

use super::arguments::ModelArguments;
use super::output::print_json;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Print the report as JSON
    #[arg(long, help_heading = None::<&str>)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    architecture: &'a str,
    synthetic: bool,
    /// All experts of all layers, packed.
    total_bytes: usize,
    layers: Vec<NumberedLayer<'a>>,
    used: &'a Provenance,
}

#[derive(Serialize)]
struct NumberedLayer<'a> {
    layer: usize,
    #[serde(flatten)]
    report: LayerReport<'a>,
}

#[derive(PartialEq, Serialize)]
struct LayerReport<'a> {
    hidden: usize,
    intermediate: usize,
    experts: usize,
    top_k: usize,
    activation: Activation,
    weight_on_input: bool,
    gate: Option<MatrixReport<'a>>,
    up: MatrixReport<'a>,
    down: MatrixReport<'a>,
    /// One expert's codes and scales.
    source_bytes: usize,
    /// One expert's packed record.
    expert_bytes: usize,
}

#[derive(PartialEq, Serialize)]
struct MatrixReport<'a> {
    format: &'a str,
    bits_per_weight: f64,
    /// Columns per scale, where scales are floats. Checkpoints vary it within one format.
    scale_columns: Option<usize>,
    factor: Factor,
    bias: bool,
    act_order: bool,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let model = arguments.model.open()?;
    let report = Report::new(&model);
    if arguments.json {
        return print_json(&report);
    }
    report.print();
    Ok(())
}

impl<'a> Report<'a> {
    fn new(model: &'a Model) -> Self {
        let layers: Vec<_> = model.layers().iter().map(NumberedLayer::new).collect();
        let total_bytes = layers.iter().map(|layer| layer.report.experts * layer.report.expert_bytes).sum();
        Self {
            architecture: model.architecture(),
            synthetic: model.is_synthetic(),
            total_bytes,
            layers,
            used: &model.description().used,
        }
    }

    /// Layers that are alike share a paragraph.
    fn print(&self) {
        let (architecture, total) = (self.architecture.escape_debug(), Size(self.total_bytes as u64));
        let weights = if self.synthetic { "synthetic experts" } else { "experts" };
        println!("{architecture}: {total} of {weights}");
        for (index, NumberedLayer { report, .. }) in self.layers.iter().enumerate() {
            if self.layers[..index].iter().all(|earlier| earlier.report != *report) {
                let alike = self.layers.iter().filter(|other| other.report == *report);
                println!("\nLayers {}", describe_numbers(alike.map(|other| other.layer)));
                report.print();
            }
        }
        let Provenance { keys, tensors, left_to_the_engine } = self.used;
        print_list("Keys used", keys.iter().map(|(key, value)| format!("{key} = {value}")));
        print_list("Tensors used", tensors.iter().cloned());
        print_list("Tensors of the expert blocks that are left to the engine", left_to_the_engine.iter().cloned());
    }
}

/// The lines come from the checkpoint, so none may steer the terminal.
fn print_list(title: &str, lines: impl Iterator<Item = String>) {
    for (index, line) in lines.enumerate() {
        if index == 0 {
            println!("\n{title}");
        }
        println!("  {}", line.replace(char::is_control, " "));
    }
}

impl<'a> NumberedLayer<'a> {
    fn new(Layer { number, spec }: &'a Layer) -> Self {
        let report = LayerReport {
            hidden: spec.hidden,
            intermediate: spec.intermediate,
            experts: spec.experts,
            top_k: spec.top_k,
            activation: spec.activation,
            weight_on_input: spec.weight_on_input,
            gate: spec.gate.as_ref().map(MatrixReport::new),
            up: MatrixReport::new(&spec.up),
            down: MatrixReport::new(&spec.down),
            source_bytes: spec.source_bytes(),
            expert_bytes: RecordLayout::new(spec).bytes,
        };
        Self { layer: *number, report }
    }
}

impl LayerReport<'_> {
    fn print(&self) {
        let Self { hidden, intermediate, experts, top_k, activation, .. } = self;
        println!("  geometry    hidden {hidden}, intermediate {intermediate}, {experts} experts, {top_k} per token");
        let mut math = vec![activation.name().to_owned()];
        if let Activation::GptOss { alpha, .. } = activation {
            math.push(format!("alpha {alpha}"));
        }
        if let Activation::SoftCapped { gate_cap, up_cap } = activation {
            math.push(format!("caps {gate_cap} and {}", up_cap.map_or("none".into(), |cap| cap.to_string())));
        }
        math.extend(activation.limit().map(|limit| format!("limit {limit}")));
        math.extend(self.weight_on_input.then(|| "router weight on the input".into()));
        println!("  activation  {}", math.join(", "));
        for (name, matrix) in
            self.gate.iter().map(|gate| ("gate", gate)).chain([("up", &self.up), ("down", &self.down)])
        {
            println!("  {name:<12}{}", matrix.describe());
        }
        println!("  an expert   {} packed, from {}", Size(self.expert_bytes as u64), Size(self.source_bytes as u64));
    }
}

impl<'a> MatrixReport<'a> {
    fn new(MatrixSpec { format, factor, bias, permuted }: &'a MatrixSpec) -> Self {
        let scale = format.field(Role::Scale).filter(|field| matches!(field.encoding, Encoding::Float(_)));
        Self {
            format: &format.name,
            bits_per_weight: format.bits_per_weight(),
            scale_columns: scale.map(|field| field.period),
            factor: *factor,
            bias: *bias,
            act_order: *permuted,
        }
    }

    fn describe(&self) -> String {
        let mut facts = vec![self.format.to_owned(), format!("{:.2} bits a weight", self.bits_per_weight)];
        facts.extend(self.scale_columns.map(|columns| format!("a scale per {columns} columns")));
        let flags = [
            (matches!(self.factor, Factor::PerMatrix | Factor::Divisor), "a global scale"),
            (self.factor == Factor::PerRow, "a scale per row"),
            (self.act_order, "act-order"),
            (self.bias, "bias"),
        ];
        facts.extend(flags.into_iter().filter(|(set, _)| *set).map(|(_, fact)| fact.into()));
        facts.join(", ")
    }
}
